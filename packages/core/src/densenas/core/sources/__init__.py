"""Finding what a name or a path means, without running it."""
