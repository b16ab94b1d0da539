# @package _global_
# An encoder from scratch on IMDB, split into stages, with a trace of each rank. Columns go by position.
defaults:
  - override /data: imdb
  - override /model: scratch
  - override /hardware: pipeline
  - override /profiler: torch

data:
  text: 0
  label: 1
  max_length: 200
trainer:
  batch_size: 32
  lr: 5e-5
hardware:
  microbatches: 8
