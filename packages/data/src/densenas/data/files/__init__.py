"""Image files, videos, and the stores that open them."""
