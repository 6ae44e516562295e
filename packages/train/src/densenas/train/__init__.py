"""Tasks, training, distillation, quantisation and evaluation."""

import densenas.core.openmp  # noqa: F401
