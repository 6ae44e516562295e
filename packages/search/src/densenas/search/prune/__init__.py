"""Pruning a fine-tuned network: importance, reconstruction and sensitivity."""
