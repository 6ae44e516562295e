"""Architectures, and the spaces that they are chosen from."""
