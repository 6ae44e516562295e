"""Training one network, scoring it, and classifying images with it."""
