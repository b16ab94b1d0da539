# hydra-submitit-launcher, with the resources that `hardware` needs. docs/slurm.md explains the keys.
_target_: hydra_plugins.hydratune_plugins.SlurmLauncher
mode: MULTIRUN
dry_run: false
submitit_folder: ${hydra.sweep.dir}/slurm/%j
name: hydratune
timeout_min: 240
signal_delay_s: 120
array_parallelism: 256
# Derived from `hardware` where null.
nodes: null
tasks_per_node: null
cpus_per_task: null
gres: null
# Left to the cluster where null.
gpus_per_node: null
gpus_per_task: null
cpus_per_gpu: null
mem_gb: null
mem_per_gpu: null
mem_per_cpu: null
partition: null
account: null
qos: null
constraint: null
exclude: null
comment: null
setup: null
additional_parameters: {}
