"""Tasks. Each owns its head, its loss and its metrics, and nothing outside asks which it has."""

from typing import Any, TypeAlias

from densenas.core.spaces.architecture import FixedParts
from densenas.data.sets.boxes import BoxedImages
from densenas.data.sets.dataset import Data
from densenas.train.tasks import base
from densenas.train.tasks.classification.task import Classification
from densenas.train.tasks.detection.task import Detection

__all__ = ["TASKS", "Task", "task_for", "task_of"]

Task: TypeAlias = base.Task[Any]
# By whether it finds boxes.
TASKS: dict[bool, Task] = {False: Classification(), True: Detection()}


def task_for(data: Data) -> Task:
    """The kind of the labels decides."""
    return TASKS[isinstance(data.train, BoxedImages)]


def task_of(network: FixedParts) -> Task:
    return TASKS[network.finds_boxes]
