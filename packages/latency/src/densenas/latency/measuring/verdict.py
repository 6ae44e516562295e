"""Whether a measurement shows that a budget is met."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from densenas.core.errors import DensenasError
from densenas.core.sources.resolve import home_of
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Document, Record, added
from densenas.core.storage.run_folder import BUDGET_FORMAT
from densenas.core.storage.writing import StrPath
from densenas.latency.conditions import Conditions

Budget = Literal["met", "not met", "not confirmed"]
# The plain median lies a little above the corrected figure even on a quiet machine, up to this.
MAX_MEDIAN_RATIO = 1.1
MAX_CORRECTION = 0.1
_MEASURE_AGAIN = "Stop other work on the device, and run `latency measure` again."
_DERIVE_AGAIN = "Derive a faster one with `search derive --margin`, or use a smaller --input-size."
_IF_IDLE = "If the device was idle, derive a faster network with `search derive --margin`."
_BUILD_AGAIN = (
    "Build the table again on a quiet device with `latency build-lut --force`, and measure with "
    "that --lut."
)


class Times(Record):
    """Milliseconds for one batch. With a `frame_size`, each covers the path from a frame too.

    `paced_ms` and `paced_p90_ms` are of a plain loop at `paced_fps`. If the conditions have `fps`,
    all times are at that pace. Nine frames in ten can then be expected to keep to `assured_ms`.
    """

    measured_ms: float | None = None
    uncorrected_ms: float | None = None
    median_ms: float | None = None
    p90_ms: float | None = None
    paced_ms: float | None = None
    paced_p90_ms: float | None = added(None)
    paced_fps: float | None = added(None)
    assured_ms: float | None = added(None)
    conditions: Conditions


class Target(NamedTuple):
    """A budget for one batch, and the conditions that it was set for, if any."""

    ms: float
    conditions: Conditions | None = None


class KeptBudget(Document):
    """The budget of the run that a fine-tuned or derived network came from."""

    FORMAT: ClassVar[str] = BUDGET_FORMAT

    target_ms: float
    conditions: Conditions | None


def target_of(source: StrPath | Architecture, given_ms: float | None) -> Target | None:
    """The budget that was given, or else the one that a run's network was derived for."""
    if given_ms is not None:
        if not 0 < given_ms < math.inf:
            raise DensenasError("The target must be a positive number of milliseconds.")
        return Target(given_ms)
    if isinstance(source, Architecture) or not (run := home_of(source)):
        return None
    if not (stored := run.stored_budget(Path(source))):
        return None
    kept = KeptBudget.from_dict(stored, str(run.path))
    return Target(kept.target_ms, kept.conditions)


def check_pace(fps: float | None, target_ms: float | None) -> None:
    if fps and target_ms and target_ms > 1000 / fps:
        raise DensenasError(
            f"At {fps:g} frames a second, each has {1000 / fps:.4g} ms, so a budget of "
            f"{target_ms:g} ms would fall behind. Lower --target-ms or --fps."
        )


def judge(target: Target, times: Times, doubts: Sequence[str]) -> tuple[Budget, str]:
    """The verdict, and sentences that give its reason and what to do next."""
    conditions, measured_ms = times.conditions, times.measured_ms
    if measured_ms is None or times.median_ms is None:
        return "not confirmed", (
            "The latency is predicted only. Run `latency measure` on the table's device, or name "
            "that with --host."
        )
    # A budget may be held against the whole path, or at a pace, but not the other way round.
    wanted = target.conditions or conditions
    wanted = wanted.replace(
        frame_size=wanted.frame_size or conditions.frame_size, fps=wanted.fps or conditions.fps
    )
    if changes := wanted.differences(conditions) + wanted.frame_differences(conditions):
        return "not confirmed", (
            f"The budget was set for other conditions: {'; '.join(changes)}. Measure under those, "
            "or give --target-ms for these."
        )
    what = "The path from a frame to an answer" if conditions.frame_size else "The network"
    scale = measured_ms / (times.uncorrected_ms or measured_ms)
    if conditions.fps:
        return _at_pace(target.ms, times, what, scale)
    verdict, note = _back_to_back(target.ms, measured_ms, times.median_ms, what, scale - 1, doubts)
    return verdict, f"{note} {_pace_notice(target.ms, times)}"


def _pace_notice(target_ms: float, times: Times) -> str:
    said = "This verdict is for calls back to back"
    if not (times.paced_ms and times.paced_p90_ms):
        return f"{said}."
    said += f". At {times.paced_fps:g} frames a second, the median is {times.paced_ms:.4g} ms"
    if times.paced_p90_ms <= target_ms:
        return f"{said}."
    return (
        f"{said}, and more than one frame in ten is over the budget. A table or a run with --fps "
        "makes it hold at a camera's pace."
    )


def _at_pace(target_ms: float, times: Times, what: str, scale: float) -> tuple[Budget, str]:
    """By the clock, so the table's errors play no part. Drift never counts in favour."""
    fps, p90_ms = times.conditions.fps, times.p90_ms
    assert fps and p90_ms and times.assured_ms
    said = (
        f"This verdict is for a pace of {fps:g} frames a second. {what} takes up to {p90_ms:.4g} "
        "ms "
        f"for nine frames in ten, with a median of {times.median_ms:.4g} ms, against a budget of "
        f"{target_ms:.4g} ms."
    )
    if p90_ms > 1000 / fps:
        return "not met", f"{said} That is too slow to keep up with the frames. {_DERIVE_AGAIN}"
    if times.assured_ms * max(scale, 1) <= target_ms:
        return "met", said
    if p90_ms * min(scale, 1) > target_ms:
        return "not met", f"{said} {_DERIVE_AGAIN}"
    return "not confirmed", (
        f"{said} That is too close to call, as the slowest frames vary from one minute to the "
        "next. "
        f"{_MEASURE_AGAIN} {_IF_IDLE}"
    )


def _back_to_back(
    target_ms: float,
    measured_ms: float,
    median_ms: float,
    what: str,
    correction: float,
    doubts: Sequence[str],
) -> tuple[Budget, str]:
    times = f"{what} measures {measured_ms:.4g} ms, with a plain median of {median_ms:.4g} ms"
    times += f", against a budget of {target_ms:.4g} ms."
    if abs(correction) > MAX_CORRECTION:
        state, fix = ("slower", _MEASURE_AGAIN) if correction < 0 else ("faster", _BUILD_AGAIN)
        return "not confirmed", (
            f"{times} But the device ran {state} than for the table, and a correction of "
            f"{correction:+.0%} is too large to judge by. {fix}"
        )
    if min(measured_ms, median_ms) > target_ms:
        return "not met", f"{times} {_DERIVE_AGAIN}"
    if max(measured_ms, median_ms) > target_ms:
        return "not confirmed", (
            f"{times} Only one of the two is within it. {_MEASURE_AGAIN} {_IF_IDLE}"
        )
    if doubts:
        reasons = "; ".join(doubts)
        return "not confirmed", f"{times} But the table is unreliable: {reasons}. {_BUILD_AGAIN}"
    return "met", times
