# @package _global_
# GPT-2 on questions with answers.
defaults:
  - override /data: qa
  - override /model: gpt2

trainer:
  batch_size: 32
  lr: 2e-4
  clip: 1.0
  eval_every: 100
  save_every: 100
  keep: 2
  patience: 5
hardware:
  activation_checkpointing: true
hub:
  every_save: true
