"""What TensorRT logs: the reasons for its failures, and its warnings."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from densenas.core.errors import log

_KEPT_LINES = 500
_SHORT_OF_MEMORY = re.compile("insufficient|out of memory|outofmemory|oom error", re.IGNORECASE)
SKIPPED_TACTICS = "TensorRT skipped tactics for lack of memory"


@lru_cache(maxsize=None)
def logger_for(trt: Any) -> Any:
    """One for the process: TensorRT keeps the first that it is given."""

    class Collector(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.lines: list[str] = []
            self.shown: set[str] = set()

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                self.lines = [*self.lines[1 - _KEPT_LINES :], message.strip()]

    return Collector()


def show_warnings(trt: Any) -> bool:
    """Pass on each kind of warning once. Gives whether the last build was short of memory."""
    logger = logger_for(trt)
    lines, logger.lines = logger.lines, []
    for line in lines:
        if (kind := re.sub(r"0x\w+|\d+", "", line)[:60]) not in logger.shown:
            logger.shown.add(kind)
            log.warning("TensorRT says: %s", line)
    return any(map(_SHORT_OF_MEMORY.search, lines))
