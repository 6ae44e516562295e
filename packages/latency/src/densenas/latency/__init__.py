"""Latency tables: building, predicting, measuring and validating."""

import densenas.core.openmp  # noqa: F401
from densenas.latency.build import build_table
from densenas.latency.conditions import BackendSettings
from densenas.latency.doctor import BackendCheck, check_backends
from densenas.latency.importing import import_table
from densenas.latency.inspection import TableDiff, diff_tables, write_csv
from densenas.latency.measurement import Measurement, measure
from densenas.latency.plots import plot_validation
from densenas.latency.prediction import Prediction, predict
from densenas.latency.table import Table
from densenas.latency.validation import Validation, validate

__all__ = [
    "BackendCheck",
    "BackendSettings",
    "Measurement",
    "Prediction",
    "Table",
    "TableDiff",
    "Validation",
    "build_table",
    "check_backends",
    "diff_tables",
    "import_table",
    "measure",
    "plot_validation",
    "predict",
    "validate",
    "write_csv",
]
