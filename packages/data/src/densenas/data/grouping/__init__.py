"""Which images belong together, and which groups are held out."""
