"""Scoring a trained model, and asking it for answers."""
