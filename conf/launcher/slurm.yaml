# @package _global_
# A Slurm job array with a GPU for each job. A battery requests none, and only reads the store.
defaults:
  - override /hydra/launcher: submitit_slurm

engine:
  device: ${slurm_device:}

hydra:
  mode: MULTIRUN
  launcher:
    gres: ${slurm_gres:}
    cpus_per_task: 4
    mem_gb: 48
    timeout_min: 120
    max_num_timeout: 10 # The maximum number of times that a timed-out job is requeued.
