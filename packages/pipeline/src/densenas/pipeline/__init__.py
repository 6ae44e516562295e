"""From images and a budget to a shipped file and its report."""

import densenas.core.openmp  # noqa: F401
from densenas.pipeline.report.page import write_report
from densenas.pipeline.stages import PipelineResult, run

__all__ = ["PipelineResult", "run", "write_report"]
