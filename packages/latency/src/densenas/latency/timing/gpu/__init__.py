"""NVIDIA cards: finding them, running on them and watching them."""
