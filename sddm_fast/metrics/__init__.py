"""Scores of faithfulness, realism and photometry."""
