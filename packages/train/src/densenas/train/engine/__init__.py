"""What every schedule of steps needs, for a search as for a training."""
