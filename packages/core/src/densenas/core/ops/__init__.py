"""What an op is made of, and what it is called."""
