"""Weights and images that are the same here and in timm's own environment. Only numpy is used."""

import math
import zlib

import numpy as np

SIZES = ((96, 96), (75, 131))


def tensor(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) > 1:
        values = rng.standard_normal(shape) * math.sqrt(1.3 / math.prod(shape[1:]))
    elif name.endswith(("weight", "running_var")):
        values = rng.uniform(0.7, 1.3, shape)
    else:
        values = rng.normal(0.1 * name.endswith("bias"), 0.1, shape)
    return values.astype(np.float32)


def images(size):
    """Four, with coarse patterns that pooling does not average away."""
    rng = np.random.RandomState(size[0])
    coarse = rng.standard_normal((4, 3, 5, 5)).repeat(30, 2).repeat(30, 3)
    noise = rng.standard_normal((4, 3, *size))
    return (coarse[:, :, : size[0], : size[1]] + 0.3 * noise).astype(np.float32)
