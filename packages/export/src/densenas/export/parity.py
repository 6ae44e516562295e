"""Checking an exported network against torch."""

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.errors import DensenasError
from densenas.core.graphs.weights import Floats
from densenas.core.networks.novelty import Novelty, with_features
from densenas.core.networks.picking import corners_of, logits_of, pick_boxes
from densenas.core.networks.probes import probe_images
from densenas.core.spaces.architecture import Architecture
from densenas.export.interface import Infer, Interface
from densenas.latency.timing.runner import joined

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
    novelty: Novelty | None = None,
) -> float:
    """The RMS difference in logits, over how much logits vary from image to image.

    Against the logits' size, a network that ignored its input could pass.
    """
    batches = -(-_IMAGES // batch_size)
    images = interface.possible(probe_images(architecture, batches * batch_size, seed=1))
    with torch.no_grad():
        parts = [with_features(network, architecture.whole, part) for part in images.split(_IMAGES)]
        outputs, features = map(torch.cat, zip(*parts, strict=True))
    through_file, expected = interface.adapted(infer), interface.comparable(outputs)
    found, *more = joined([through_file(batch.numpy()) for batch in images.chunk(batches)])
    error = (_of_boxes if architecture.finds_boxes else _of_logits)(found, expected)
    if novelty:
        # It is made to magnify small differences, so it gets a tenth of their weight.
        ours, theirs = np.log1p(more[0][:, 0]), novelty(features).log1p().numpy()
        error = float(np.maximum(error, _rms(ours - theirs) / 10))
    if not error <= TOLERANCE[precision]:
        fix = "Please report this." if precision == "fp32" else "Use --precision fp32."
        raise DensenasError(
            f"The exported network differs from torch by {error:.2g} of the logits' variation, "
            f"where {precision} allows {TOLERANCE[precision]:g}. Nothing was written. {fix}"
        )
    return error


def _of_logits(found: Floats, logits: Tensor) -> float:
    expected = logits.numpy()
    # The floor keeps a constant network from failing on rounding alone.
    variation = max(_rms(expected - expected.mean(0)), 1e-2 * _rms(expected), 1e-12)
    return _rms(found - expected) / variation


def _of_boxes(found: Floats, maps: Tensor) -> float:
    """Rounding may change which of two equal cells is picked, so a box may be any cell's.

    Each is set against the cell that is most like it, and the scores against torch's own.
    """
    cells, logits = corners_of(maps).flatten(1, 2).clamp(0, 1), logits_of(maps).flatten(2)
    rows, spread = torch.tensor(found), max(float(logits.std()), 1e-2)
    ours, theirs = (each[..., 4].logit(1e-6) for each in (rows, pick_boxes(maps)))
    own = logits.take_along_dim(rows[..., 5:].long().clamp(0, logits.shape[1] - 1), 1)
    # A cell is the unit of a box's error.
    apart = torch.cdist(rows[..., :4], cells, p=1) * min(maps.shape[2:]) / 4
    apart = (apart + (own.sigmoid().logit(1e-6) - ours[..., None]).abs() / spread).amin(2)
    return float(max(apart[rows[..., 4] > 0].mean(), (ours - theirs).abs().median() / spread))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
