"""Accuracy of a network on labelled images."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.files import Record
from densenas.search.data.decoder import UNREADABLE
from densenas.search.engine.distributed import RankFeed

_MAX_CONFUSION_CLASSES = 200
_BATCH_PIXELS = 2**17
_MIN_BATCH = 16


class Evaluation(Record):
    """Percentages. `confusion` is [true][predicted], and is left out above 200 classes.

    `seen_images` counts the scored images that the model was trained on, if that is known.
    """

    top1: float
    top5: float
    balanced_top1: float
    largest_class_percent: float
    images: int
    unreadable_images: int
    recall: dict[str, float | None]
    confusion: tuple[tuple[int, ...], ...] | None
    seen_images: int | None = None


def evaluation_batch_size(input_size: tuple[int, int]) -> int:
    return max(_MIN_BATCH, _BATCH_PIXELS // (input_size[0] * input_size[1]))


@torch.no_grad()
def score_network(
    network: Callable[[Tensor], Tensor],
    feed: RankFeed,
    class_names: tuple[str, ...],
    batch_size: int,
) -> Evaluation:
    """In float32, with each image counted once however many ranks there are."""
    classes = len(class_names)
    rows = [torch.empty(0, 1 + min(5, classes), dtype=torch.int64, device=feed.ranks.device)]
    for images, labels in feed.once(batch_size):
        rows.append(torch.cat([labels[:, None], network(images).topk(min(5, classes)).indices], 1))
    table = np.concatenate(feed.ranks.gather(torch.cat(rows).cpu().numpy()))
    readable = table[table[:, 0] != UNREADABLE]
    if not len(readable):
        raise DensenasError("None of the images to evaluate on can be read. Replace them.")
    truth, guesses = readable[:, 0], readable[:, 1:]
    counts = np.bincount(truth, minlength=classes)
    hits = np.bincount(truth[guesses[:, 0] == truth], minlength=classes)
    recall = [100 * hit / n if n else None for hit, n in zip(hits, counts, strict=True)]
    confusion = None
    if classes <= _MAX_CONFUSION_CLASSES:
        cells = np.bincount(truth * classes + guesses[:, 0], minlength=classes**2)
        confusion = cells.reshape(classes, classes).tolist()
    return Evaluation(
        top1=100 * hits.sum() / len(truth),
        top5=100 * (guesses == truth[:, None]).any(1).mean(),
        balanced_top1=float(np.mean([value for value in recall if value is not None])),
        largest_class_percent=100 * counts.max() / len(truth),
        images=len(truth),
        unreadable_images=len(table) - len(truth),
        recall=dict(zip(class_names, recall, strict=True)),
        confusion=confusion,
    )
