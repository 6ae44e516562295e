"""Searching inside a pretrained network: every candidate is a part of it."""
