# @package _global_
# BERT maps a mention to its entity. Each epoch draws fresh rows from each class and augments them afresh.
defaults:
  - override /data: mentions
  - override /model: bert

seed: 42
data:
  per_class: 10
  augment: [chars, word_drop, word_swap, case, punctuation]
trainer:
  batch_size: 32
  lr: 1e-4
  epochs: 20
hardware:
  deterministic: true
