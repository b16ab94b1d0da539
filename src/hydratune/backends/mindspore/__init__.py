"""Training with MindSpore, on Ascend or on a CPU. torch still draws the first weights and writes the export."""
