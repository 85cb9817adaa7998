"""A format is a way to find the config, and a mapping of names."""
