"""The command line: flags in, and text out."""
