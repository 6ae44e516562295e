"""Labelled images, their splits, and leakage between those."""
