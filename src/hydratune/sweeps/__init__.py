"""Many runs in one folder: a grid or a search, here or on a cluster, and what they add up to."""
