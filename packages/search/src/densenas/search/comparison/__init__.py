"""Baselines, and comparing the found network with them."""
