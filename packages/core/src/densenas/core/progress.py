"""Progress and notices. Both go to stderr; results never do."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("densenas")


def progress_bar(description: str, total: int, unit: str, initial: int = 0) -> "tqdm[Any]":
    """Shown when the `densenas` logger shows information; redrawn rarely when sent to a file."""
    interval_s = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        unit=unit,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=interval_s,
        maxinterval=2 * interval_s,
        smoothing=0.02,
        dynamic_ncols=True,
    )
