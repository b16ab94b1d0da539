# A few steps, to see that everything fits together. Add data.limit=100 to shorten scoring too.
max_steps: 4
batch_size: 8
log_every: 1
