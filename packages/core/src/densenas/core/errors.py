"""The errors and the notices that users are meant to see."""

import importlib
import logging
from typing import Any

log = logging.getLogger("densenas")


class DensenasError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnavailableError(DensenasError):
    """A library is not installed, or does not work on this machine."""


def require(module: str, install: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UnavailableError(f"Cannot import {module} ({error}). {install}") from None
