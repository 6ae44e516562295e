"""Whether a measurement shows that a budget is met."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from densenas.core.errors import DensenasError
from densenas.core.sources.resolve import home_of
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Document
from densenas.core.storage.run_folder import BUDGET_FORMAT
from densenas.core.storage.writing import StrPath
from densenas.latency.conditions import Conditions

Budget = Literal["met", "not met", "not confirmed"]
# The plain median lies a little above the corrected figure even on a quiet machine, up to this.
MAX_MEDIAN_RATIO = 1.1
MAX_CORRECTION = 0.1
_MEASURE_AGAIN = "Stop other work on the device, and run `latency measure` again."
_BUILD_AGAIN = (
    "Build the table again on a quiet device with `latency build-lut --force`, and measure with "
    "that --lut."
)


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


def judge(
    target: Target,
    measured_ms: float | None,
    median_ms: float | None,
    uncorrected_ms: float | None,
    conditions: Conditions,
    doubts: Sequence[str],
) -> tuple[Budget, str]:
    """The verdict, and sentences that give its reason and what to do next."""
    if measured_ms is None or median_ms is None:
        return "not confirmed", (
            "The latency is predicted only. Run `latency measure` on the table's device, or name "
            "that with --host."
        )
    wanted = target.conditions or conditions
    # A budget for the network may be held against the whole path, but not the other way round.
    frames = wanted.frame_differences(conditions) if wanted.frame_size else []
    if changes := wanted.differences(conditions) + frames:
        return "not confirmed", (
            f"The budget was set for other conditions: {'; '.join(changes)}. Measure under those, "
            "or give --target-ms for these."
        )
    what = "The path from a frame to an answer" if conditions.frame_size else "The network"
    times = f"{what} measures {measured_ms:.4g} ms, with a plain median of {median_ms:.4g} ms"
    times += f", against a budget of {target.ms:.4g} ms."
    if abs(correction := measured_ms / (uncorrected_ms or measured_ms) - 1) > MAX_CORRECTION:
        state, fix = ("slower", _MEASURE_AGAIN) if correction < 0 else ("faster", _BUILD_AGAIN)
        return "not confirmed", (
            f"{times} But the device ran {state} than for the table, and a correction of "
            f"{correction:+.0%} is too large to judge by. {fix}"
        )
    if min(measured_ms, median_ms) > target.ms:
        return (
            "not met",
            f"{times} Derive a faster one with `search derive --margin`, or use a smaller "
            "--input-size.",
        )
    if max(measured_ms, median_ms) > target.ms:
        return "not confirmed", (
            f"{times} Only one of the two is within it. {_MEASURE_AGAIN} If the device was idle, "
            "derive a faster network with `search derive --margin`."
        )
    if doubts:
        reasons = "; ".join(doubts)
        return "not confirmed", f"{times} But the table is unreliable: {reasons}. {_BUILD_AGAIN}"
    return "met", times
