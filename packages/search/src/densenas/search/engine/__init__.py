"""What a search and a training share: the loop, the optimiser, the recipe and the ranks."""
