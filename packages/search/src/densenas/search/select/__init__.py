"""Selection under a budget: the cost model, Viterbi, ranking, and confirmation by measurement."""
