"""All of a model that needs no tensor framework."""
