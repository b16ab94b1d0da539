defaults:
  - train
  - override hydra/sweeper: basic
