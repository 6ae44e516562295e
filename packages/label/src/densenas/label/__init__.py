"""Labels for images that have none. They are ordinary label files, made before any other stage."""

import densenas.core.openmp  # noqa: F401
from densenas.label.folder import Labels
from densenas.label.stage import label
from densenas.label.training_data import with_unlabelled

__all__ = ["Labels", "label", "with_unlabelled"]
