"""From images and a budget to a shipped file and its report."""

import densenas.core.openmp  # noqa: F401
from densenas.pipeline.report.page import write_report
from densenas.pipeline.running import run
from densenas.pipeline.stages import PipelineResult, run_pipeline

__all__ = ["PipelineResult", "run", "run_pipeline", "write_report"]
