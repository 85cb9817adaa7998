"""Translating files: what is left to do, the batches, and the report."""
