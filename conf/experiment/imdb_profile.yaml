# @package _global_
# BERT-base on IMDB, with a profile of a few steps.
defaults:
  - override /data: imdb
  - override /model: bert
  - override /profiler: torch

trainer:
  lr: 2e-5
  weight_decay: 0.01
  eval_every: epoch
  save_every: epoch
profiler:
  shapes: true
  memory: true
  stacks: true
