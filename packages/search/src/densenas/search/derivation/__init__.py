"""From a searched supernet to a network within a budget."""
