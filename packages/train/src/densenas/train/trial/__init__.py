"""Short trials with a linear classifier, before anything is trained."""
