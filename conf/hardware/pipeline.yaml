# The model in stages over a node's devices. Further devices hold replicas, which run data parallel.
strategy: pipeline
