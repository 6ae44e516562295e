"""From a detector's maps to its boxes, in torch. The graphs' writers do the same."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from densenas.core.graphs.suppression import Algebra, excess_overlap
from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    MOST_BOXES,
    NO_BOX_LOGIT,
)

_MOST_LOG_SIZE = 10.0  # A box of more cells only overflows.
_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Min": torch.minimum,
    "Max": torch.maximum,
}


def _constant(values: ArrayLike, device: torch.device) -> Tensor:
    array = np.asarray(values, np.float32)
    return _on_device(array.tobytes(), array.shape, device)


@cache
def _on_device(content: bytes, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """They are kept, since a CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor(np.frombuffer(content, np.float32).reshape(shape), device=device)


def logits_of(maps: Tensor) -> Tensor:
    """[image, class, row, column]."""
    return maps[:, :-BOX_VALUES].float() + LOGIT_OFFSET


def corners_of(maps: Tensor) -> Tensor:
    """Every cell's box, as shares of the frame: [image, row, column, corner]."""
    values, (height, width) = maps[:, -BOX_VALUES:].float().permute(0, 2, 3, 1), maps.shape[2:]
    columns, rows = (torch.arange(count, device=maps.device) + 0.5 for count in (width, height))
    centres = values[..., :2] + torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    halves = (values[..., 2:].clamp_max(_MOST_LOG_SIZE) + LOG_SIZE_OFFSET).exp() / 2
    left, top, right, bottom = torch.cat([centres - halves, centres + halves], -1).unbind(-1)
    return torch.stack([left / width, top / height, right / width, bottom / height], -1)


def pick_boxes(maps: Tensor) -> Tensor:
    """[image, box, value], as a file gives them, the surest first."""
    logits, cells = logits_of(maps), maps.shape[2] * maps.shape[3]
    is_centre = maps[:, -BOX_VALUES:-2].abs().amax(1, keepdim=True) < 0.5
    counts = is_centre | (logits == functional.max_pool2d(logits, 3, 1, 1))
    count = min(MOST_BOXES, logits.shape[1] * cells)
    best, places = logits.where(counts, NO_BOX_LOGIT).flatten(1).topk(count)
    corners = corners_of(maps).flatten(1, 2).take_along_dim(places[..., None] % cells, 1)
    corners, labels = corners.clamp(0, 1), (places[..., None] // cells).float()
    algebra = Algebra[Tensor](
        partial(_constant, device=maps.device),
        lambda kind, first, second: _PAIRWISE[kind](first, second),
        lambda x: x.mT,
        lambda x: x.amax(2, keepdim=True),
    )
    excess = excess_overlap(algebra, corners.split(1, 2), labels, count)
    scores = best[..., None].where(excess <= 0, NO_BOX_LOGIT).sigmoid()
    order = scores.argsort(dim=1, descending=True, stable=True)
    return torch.cat([corners, scores, labels], 2).take_along_dim(order, 1)


class PickBoxes(torch.nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return pick_boxes(maps)
