"""Tasks. Each owns its head, its loss and its metrics, and nothing outside asks which it has."""

from typing import Any, TypeAlias

from densenas.core.spaces.architecture import FixedParts
from densenas.data.sets.boxes import BoxedImages
from densenas.data.sets.dataset import Data
from densenas.train.tasks import base
from densenas.train.tasks.classification.task import Classification
from densenas.train.tasks.detection.task import Detection

__all__ = ["Task", "task_for", "task_of"]

Task: TypeAlias = base.Task[Any]


def task_for(data: Data) -> Task:
    """The kind of the labels decides."""
    return Detection() if isinstance(data.train, BoxedImages) else Classification()


def task_of(network: FixedParts) -> Task:
    return Detection() if network.finds_boxes else Classification()
