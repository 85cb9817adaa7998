"""Simulated SDSS and CFHTLS stamps of the same sky."""
