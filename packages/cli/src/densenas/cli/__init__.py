"""The whole pipeline and its report.

The names load on first use, so that `--help` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from densenas.cli.pipeline import PipelineResult, run_pipeline
    from densenas.cli.report.page import write_report

__all__ = ["PipelineResult", "run_pipeline", "write_report"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    module = "report.page" if name == "write_report" else "pipeline"
    return getattr(import_module(f"densenas.cli.{module}"), name)
