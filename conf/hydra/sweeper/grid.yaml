# Every combination. Finished jobs are skipped, broken ones resumed, and a report ends the sweep.
_target_: hydra_plugins.hydratune_plugins.GridSweeper
params: null
keep_checkpoints: false
