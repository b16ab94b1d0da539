"""How examples become tokens and targets, and how scores become metrics and predictions."""
