# @package _global_
# BERT with LoRA on SST-2.
defaults:
  - override /data: sst2
  - override /model: bert

model:
  lora: {rank: 8, alpha: 32, dropout: 0.1, targets: [query, key, value]}
trainer:
  batch_size: 64
  lr: 1e-3
  epochs: 10
