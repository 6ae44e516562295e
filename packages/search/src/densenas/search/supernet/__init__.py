"""Shared weights, architecture parameters, the supernet, its objective and its trainer."""
