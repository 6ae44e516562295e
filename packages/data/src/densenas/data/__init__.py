"""Labelled images: readers, splits and the loader."""

import densenas.core.openmp  # noqa: F401
