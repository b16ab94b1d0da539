"""Sources -> tables -> examples -> tokens -> the batches of each step."""
