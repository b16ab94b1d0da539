# One device: a GPU if there is one, else the CPU.
