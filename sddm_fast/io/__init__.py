"""Finding, reading, normalising and writing images."""
