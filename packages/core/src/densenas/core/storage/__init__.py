"""Records, the files that hold them, and a run's folder."""
