"""The command line. Its public names are those of `densenas.pipeline`, and load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from densenas.pipeline import PipelineResult, run_pipeline, write_report

__all__ = ["PipelineResult", "run_pipeline", "write_report"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module("densenas.pipeline"), name)
