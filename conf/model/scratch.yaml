# An encoder with random weights, sinusoidal positions and a word vocabulary built from the training text.
scratch: {}
