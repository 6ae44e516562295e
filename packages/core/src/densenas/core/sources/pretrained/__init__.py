"""Pretrained networks in timm's format, read into our own architectures and weights."""
