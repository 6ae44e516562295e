"""Tasks. Each owns its head, its loss and its metrics, and nothing outside asks which it has."""

from densenas.data.dataset import Data
from densenas.train.tasks.base import Task
from densenas.train.tasks.classification import Classification

__all__ = ["Task", "task_for"]


def task_for(data: Data) -> Task:
    """The kind of the labels decides. So far, they are always one class for each image."""
    return Classification()
