"""A detector's losses: on labelled boxes (Liu et al., TTFNet, 2020), and on another's maps."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from densenas.core.networks.picking import corners_of, logits_of
from densenas.core.ops.detector import BOX_VALUES
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.sets.boxes import ANY_CLASS, CROWD

# A box's Gaussian has this share of its sides as its deviations, but at least so many cells.
_SPREAD, _LEAST_SPREAD_CELLS = 0.13, 0.25
_BOX_WEIGHT = 5.0


def _gaussians(labels: Tensor, height: int, width: int) -> Tensor:
    """[image, box, cell]. Each is exactly 1 in the cell of its box's centre."""

    def along(low: Tensor, high: Tensor, cells: int) -> Tensor:
        centres = ((low + high) / 2 * cells).floor().clamp(0, cells - 1)
        spreads = (_SPREAD * (high - low) * cells).clamp_min(_LEAST_SPREAD_CELLS)
        steps = (torch.arange(cells, device=labels.device) - centres[..., None]) / spreads[
            ..., None
        ]
        return (-steps.square() / 2).exp() * (steps.abs() < 3)

    classes, left, top, right, bottom, _ = labels.unbind(-1)
    rows = along(top, bottom, height) * (classes >= 0)[..., None]
    return (rows[..., None] * along(left, right, width)[..., None, :]).flatten(2)


def _in_crowds(labels: Tensor, height: int, width: int) -> Tensor:
    """[image, 1, cell]."""

    def along(low: Tensor, high: Tensor, cells: int) -> Tensor:
        centres = (torch.arange(cells, device=labels.device) + 0.5) / cells
        return ((low[..., None] <= centres) & (centres <= high[..., None])).float()

    classes, left, top, right, bottom, _ = labels.unbind(-1)
    rows = along(top, bottom, height) * (classes <= CROWD - ANY_CLASS)[..., None]
    return (rows.transpose(1, 2) @ along(left, right, width)).flatten(1)[:, None] > 0


def _giou(ours: Tensor, theirs: Tensor) -> Tensor:
    """The generalised intersection over union (Rezatofighi et al., 2019)."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp_min(0).unbind(-1)
        return width * height

    (low, high), (their_low, their_high) = ours.chunk(2, -1), theirs.chunk(2, -1)
    shared = area(low.maximum(their_low), high.minimum(their_high))
    union = area(low, high) + area(their_low, their_high) - shared + 1e-9
    return (
        shared / union + union / (area(low.minimum(their_low), high.maximum(their_high)) + 1e-9) - 1
    )


def box_loss(maps: Tensor, labels: Tensor) -> Tensor:
    """A focal loss on the centres, and for the cells around each centre, a loss on their boxes."""
    logits, gaussians = logits_of(maps).flatten(2), _gaussians(labels, *maps.shape[2:])
    classes = labels[..., :1].long().clamp_min(0).expand_as(gaussians)
    heat = torch.zeros_like(logits).scatter_reduce(1, classes, gaussians, "amax")
    # A centre is taught its box's own score, so a label that is in doubt stays so.
    sureness = (gaussians == 1) * labels[..., 5:]
    targets = torch.zeros_like(logits).scatter_reduce(1, classes, sureness, "amax")
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    counted = torch.where(heat == 1, 1, (1 - heat) ** 4 * ~_in_crowds(labels, *maps.shape[2:]))
    focal = counted * (targets - logits.sigmoid()).square() * entropy
    # A cell learns the box whose Gaussian is highest there, and every box weighs the same.
    highest, owners = gaussians.max(1)
    totals = highest.new_zeros(labels.shape[:2]).scatter_add(1, owners, highest)
    weights = highest / totals.gather(1, owners).clamp_min(1e-6)
    wanted = labels[..., 1:5].take_along_dim(owners[..., None], 1)
    on_boxes = (weights * (1 - _giou(corners_of(maps).flatten(1, 2), wanted))).sum()
    on_centres = (focal.sum((1, 2)) * (labels[:, 0, 0] != UNREADABLE)).sum()
    return (on_centres + _BOX_WEIGHT * on_boxes) / (labels[..., 0] >= 0).sum().clamp_min(
        len(maps) / 4
    )


def resized_maps(maps: Tensor, height: int, width: int) -> Tensor:
    """The same answers, in cells of another size."""
    if maps.shape[2:] == (height, width):
        return maps
    across, down = width / maps.shape[3], height / maps.shape[2]
    logits, values = maps.float().tensor_split([-BOX_VALUES], 1)
    # A larger cell takes the highest of the scores in it, since their mean would flatten a peak.
    cells = max(1, round(1 / across))
    logits = functional.interpolate(logits, (cells * height, cells * width), mode="bilinear")
    values = functional.interpolate(values, (height, width), mode="bilinear")
    x, y, log_width, log_height = values.split(1, 1)
    boxes = across * x, down * y, log_width + math.log(across), log_height + math.log(down)
    return torch.cat([functional.max_pool2d(logits, cells), *boxes], 1)


def map_divergence(maps: Tensor, wanted: Tensor) -> Tensor:
    """On the scores, and on the boxes where the other finds something. It is 0 for equal maps."""
    wanted = resized_maps(wanted, *maps.shape[2:])
    ours, theirs = logits_of(maps), logits_of(wanted)
    scores = theirs.sigmoid()
    entropies = (functional.softplus(each) - scores * each for each in (ours, theirs))
    # Where boxes are rare, the cells in which neither finds anything would drown out the rest.
    higher = scores.maximum(ours.detach().sigmoid())
    on_scores = (higher * (next(entropies) - next(entropies))).sum()
    weights = scores.amax(1).square()
    on_boxes = (weights * (1 - _giou(corners_of(maps), corners_of(wanted)))).sum()
    return (on_scores + _BOX_WEIGHT * on_boxes) / weights.sum().clamp_min(len(maps) / 4)
