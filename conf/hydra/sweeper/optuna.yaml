# TPE over ranges and choices, with successive halving. docs/sweeps.md explains the keys.
_target_: hydra_plugins.hydratune_plugins.OptunaSweeper
mode: MULTIRUN
params: null
keep_checkpoints: false
n_trials: 16
n_jobs: 1
random_trials: 6
seed: 0
prune: true
first_pruning: 1
reduction: 3
