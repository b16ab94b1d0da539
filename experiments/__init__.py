"""hydratune's commands. Each is a Hydra entry point: config in, one call out."""
