"""Whole networks and files: timing them, judging a budget, and validating a table."""
