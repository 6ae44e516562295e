"""Networks as graphs for a runtime, and INT8's forms."""
