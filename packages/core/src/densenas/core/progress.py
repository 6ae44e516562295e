"""Progress. Like the notices it goes to stderr, where results never do."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tqdm import tqdm

from densenas.core.errors import log

_LINE_INTERVAL_S, _SILENCE_S = 12.0, 17.0


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 2):.0f} seconds"
    return f"{seconds / 60:.1f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


class _Heard(logging.Filter):
    """When the user last saw a sign of life."""

    at_s = 0.0

    def filter(self, record: logging.LogRecord | None = None) -> bool:
        self.at_s = time.monotonic()
        return True


_HEARD = _Heard()


@contextmanager
def never_silent() -> Iterator[None]:
    """For work that cannot count its own progress, such as building an engine."""
    began_s, done = time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(_HEARD.at_s + _SILENCE_S - time.monotonic()):
            if time.monotonic() >= _HEARD.at_s + _SILENCE_S:
                _HEARD.filter()
                log.info("Still working, after %s.", duration(time.monotonic() - began_s))

    _HEARD.filter()
    log.addFilter(_HEARD)
    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        log.removeFilter(_HEARD)


class Progress:
    """A bar on a terminal. Elsewhere it is a line, whenever there has been none for a while.

    Either shows only when the `densenas` logger shows information.
    """

    def __init__(self, action: str, total: int, units: str, done: int = 0) -> None:
        self.action, self.total, self.units, self.done = action, total, units, done
        on_terminal = sys.stderr.isatty()
        self._lines = not on_terminal
        self._first = done
        self._began_s = self._shown_s = time.perf_counter()
        self._bar = tqdm(
            desc=action,
            total=total,
            initial=done,
            unit=units,
            bar_format="{desc}: {bar} {n} of {total} {unit}{postfix}",
            disable=not (on_terminal and log.isEnabledFor(logging.INFO)),
            delay=1,
            leave=False,
            dynamic_ncols=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def say(self, text: str) -> None:
        self._shown_s = time.perf_counter()
        log.info("%s", text)

    def update(self, count: int = 1, left_s: float | None = None) -> None:
        """`left_s` is the caller's own estimate. Without one, all items count as equal."""
        self.done += count
        now_s, new = time.perf_counter(), self.done - self._first
        if left_s is None and 10 * new >= self.total - self._first > new:
            left_s = (now_s - self._began_s) * (self.total - self.done) / new
        estimate = f"about {duration(left_s)} left" if left_s else ""
        self._bar.set_postfix_str(estimate, refresh=False)
        if self._bar.update(count):
            _HEARD.filter()
        if self._lines and now_s - self._shown_s >= _LINE_INTERVAL_S:
            state = f"{self.done:,} of {self.total:,} {self.units}"
            self.say(", ".join(filter(None, [f"{self.action}: {state}", estimate])) + ".")


def ms_text(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g} ms"
