"""Latency tables: building, predicting, measuring and validating."""

import densenas.core.openmp  # noqa: F401
from densenas.latency.conditions import BackendSettings
from densenas.latency.doctor import BackendCheck, check_backends
from densenas.latency.hosts import measuring_on
from densenas.latency.measuring.measurement import Measurement
from densenas.latency.measuring.models import SideBySide, measure, measure_together
from densenas.latency.measuring.validation import Validation, plot_validation, validate
from densenas.latency.tables.authors_table import import_table
from densenas.latency.tables.builder import build_table
from densenas.latency.tables.inspection import TableDiff, diff_tables, write_csv
from densenas.latency.tables.prediction import Prediction, predict
from densenas.latency.tables.table import Table

__all__ = [
    "BackendCheck",
    "BackendSettings",
    "Measurement",
    "Prediction",
    "SideBySide",
    "Table",
    "TableDiff",
    "Validation",
    "build_table",
    "check_backends",
    "diff_tables",
    "import_table",
    "measure",
    "measure_together",
    "measuring_on",
    "plot_validation",
    "predict",
    "validate",
    "write_csv",
]
