defaults:
  - train
  - override hydra/sweeper: basic
  - _self_

hydra:
  mode: MULTIRUN
  sweep:
    dir: outputs/.fetch
