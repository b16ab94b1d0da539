"""The typed settings, their checks and their composition. Nothing here imports a heavy library."""
