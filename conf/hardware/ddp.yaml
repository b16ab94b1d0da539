# Data parallel: each device has the whole model and a share of every batch.
strategy: ddp
