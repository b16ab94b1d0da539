"""Training and scoring with PyTorch."""
