"""Models to learn from or to beat, whoever made them."""
