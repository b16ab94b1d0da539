"""The only code that imports a tensor framework."""
