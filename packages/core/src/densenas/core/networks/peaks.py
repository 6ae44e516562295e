"""From a detector's maps to its boxes, in torch. The graphs' writers do the same."""

import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.ops.detector import (
    BOX_VALUES,
    LOG_SIZE_OFFSET,
    LOGIT_OFFSET,
    MOST_BOXES,
    NO_PEAK,
)

_MOST_LOG_SIZE = 10.0  # A box of more cells only overflows.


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
    """[image, box, value], as a file gives them, the surest first (Zhou et al., 2019)."""
    logits, cells = logits_of(maps), maps.shape[2] * maps.shape[3]
    peaks = logits.where(logits == functional.max_pool2d(logits, 3, 1, 1), NO_PEAK).flatten(1)
    best, places = peaks.topk(min(MOST_BOXES, peaks.shape[1]))
    corners = corners_of(maps).flatten(1, 2).take_along_dim(places[..., None] % cells, 1)
    rest = torch.stack([best.sigmoid(), (places // cells).float()], -1)
    return torch.cat([corners.clamp(0, 1), rest], -1)


class PickBoxes(torch.nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return pick_boxes(maps)
