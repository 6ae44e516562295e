"""Checking an exported network against torch."""

import numpy as np
import torch
from torch import nn

from densenas.core.errors import DensenasError
from densenas.core.graphs.weights import Floats
from densenas.core.networks.probes import probe_images
from densenas.core.spaces.architecture import Architecture
from densenas.export.interface import Infer, Interface

# TF32 and FP16 both keep 10 bits of each operand. INT8 is set against a module that rounds alike,
# but one value that falls on the other side of a step moves all that follow it.
TOLERANCE = {"fp32": 1e-3, "tf32": 5e-2, "fp16": 5e-2, "int8": 0.5}
_IMAGES = 8


def check_parity(
    architecture: Architecture,
    network: nn.Module,
    interface: Interface,
    infer: Infer,
    batch_size: int,
    precision: str,
) -> float:
    """The RMS difference in logits, over how much logits vary from image to image.

    Against the logits' size, a network that ignored its input could pass.
    """
    batches = -(-_IMAGES // batch_size)
    images = interface.possible(probe_images(architecture, batches * batch_size, seed=1))
    with torch.no_grad():
        expected = interface.comparable(torch.cat([*map(network, images.split(_IMAGES))])).numpy()
    through_file = interface.adapted(infer)
    found = np.concatenate([through_file(batch.numpy()) for batch in images.chunk(batches)])
    # The floor keeps a constant network from failing on rounding alone.
    variation = max(_rms(expected - expected.mean(0)), 1e-2 * _rms(expected), 1e-12)
    error = _rms(found - expected) / variation
    if not error <= TOLERANCE[precision]:
        fix = "Please report this." if precision == "fp32" else "Use --precision fp32."
        raise DensenasError(
            f"The exported network differs from torch by {error:.2g} of the logits' variation, "
            f"where {precision} allows {TOLERANCE[precision]:g}. Nothing was written. {fix}"
        )
    return error


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
