"""Searching a densely connected space from scratch, as DenseNAS was published."""
