"""What a run shows and writes for people: the console, JSON Lines, TensorBoard."""
