"""What TensorRT logs: the reasons for its failures, and its warnings."""

from __future__ import annotations

import platform
import re
import shlex
from functools import lru_cache
from pathlib import Path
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


def why_it_cannot_start(trt: Any) -> str:
    """The likely cause and its fix, from what has been logged."""
    logged = " ".join(logger_for(trt).lines)
    library = re.search(r"libnvinfer_builder_resource[\w.]*\.so[.\d]*\d", logged)
    # TensorRT 8 may log only that the library did not load, and not why.
    name, version = platform.libc_ver()
    forbids = name == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 41)
    if not (library and (forbids or "executable stack" in logged)):
        return (
            "Check that `nvidia-smi` works, and that the driver is new enough for the CUDA that "
            "this TensorRT was built for."
        )
    packages = Path(getattr(trt, "__file__", None) or ".").resolve().parent.parent
    found = [*packages.glob(f"tensorrt*/{library[0]}"), *Path("/usr/lib").glob(f"*/{library[0]}")]
    return (
        "That library asks for an executable stack, which glibc refuses from version 2.41 on. It "
        "does not need one. With patchelf 0.18 or later, which pip can install, run `patchelf "
        f"--clear-execstack {shlex.quote(str(found[0])) if found else library[0]}`."
    )
