"""Timing whole networks under a table's conditions, beside what the table predicts."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.records import Document, added
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.measuring.devices import AwayError, backend_for, timer_for
from densenas.latency.measuring.layers import LayerTime
from densenas.latency.measuring.steady_state import paced_timing, quiet_timing
from densenas.latency.measuring.verdict import MAX_CORRECTION, Budget, Target, Times, judge
from densenas.latency.pace import USUAL_FPS, plain_loop_ms
from densenas.latency.tables.prediction import predict
from densenas.latency.tables.table import Table, table_of
from densenas.latency.timer import Timer, Timing
from densenas.latency.timing.runner import Runner

_DEFAULT_SECONDS = 30.0
# For a verdict, a quiet spell is waited for this many times as long.
_VERDICT_PATIENCE = 4
_TURNED_OFF = ("measuring was turned off",)
# The frames of a paced loop: when it only informs, when it guides a search, and for a verdict.
_SOME_FRAMES, _GUIDING_FRAMES, _VERDICT_FRAMES, _FEWEST_FRAMES = 45, 120, 400, 3
# Another loop's 90th percentile is up to so many times this one's.
_LATER_LOOPS, _FRAMES_OF_A_PART = 1.1, 100


def _made_up_notice(inputs: Sequence[str]) -> str:
    return (
        f"The model's further inputs were given made-up values: {'; '.join(inputs)}. Its time may "
        "depend on them, as on a threshold for boxes. Export it with your own values built in."
    )


class Measurement(Times, Document):
    """Away from the table's device, only `predicted_ms` is set.

    `measured_ms` is on the table's scale when the two are `comparable`, and uncorrected otherwise.
    `differences` names what sets them apart. `budget` is the verdict on `target_ms`, and
    `budget_note` gives the reason and what to do next. `layers` are there if they were asked for.
    `made_up_inputs` has what a model's inputs beside the image were given.
    """

    FORMAT: ClassVar[str] = "densenas-measurement"

    predicted_ms: float | None = None
    error_percent: float | None = None
    batch_size: int
    comparable: bool = False
    differences: tuple[str, ...] = ()
    target_ms: float | None = None
    budget: Budget | None = None
    budget_note: str | None = None
    layers: tuple[LayerTime, ...] = added(())
    made_up_inputs: tuple[str, ...] = added(())

    def fed_by(self, runner: Runner) -> Self:
        if made_up := runner.further_inputs():
            log.warning("%s", _made_up_notice(made_up))
        return self.replace(made_up_inputs=made_up)

    def judged(self, target: Target | None, table: Table | None) -> Self:
        """With the verdict on `target`. The table's doubts count if it corrected this figure."""
        if target is None:
            return self.replace(target_ms=None, budget=None, budget_note=None)
        doubts = table.doubts if table and self.comparable else []
        budget, note = judge(target, self, doubts)
        if budget == "met" and self.made_up_inputs:
            budget, note = "not confirmed", f"{note} {_made_up_notice(self.made_up_inputs)}"
        return self.replace(target_ms=target.ms, budget=budget, budget_note=note)


def warn_of_drift(correction: float) -> None:
    if abs(correction) > MAX_CORRECTION:
        log.warning(
            "The device is running %s than when the table was built, so measured_ms was corrected "
            "by %+.0f%%. Stop other work on it, and measure again.",
            *("slower" if correction < 0 else "faster", 100 * correction),
        )


def seconds_for_measuring(for_verdict: bool = False) -> float:
    return _DEFAULT_SECONDS * (_VERDICT_PATIENCE if for_verdict else 1)


def measurement_of(
    timer: Timer, timing: Timing, table: Table | None, predicted_ms: float | None
) -> Measurement:
    comparable, conditions = bool(timer.references), timer.backend.conditions
    if table and table.conditions.frame_differences(conditions):
        predicted_ms = None
    return Measurement(
        predicted_ms=predicted_ms,
        measured_ms=timing.ms,
        error_percent=100 * (predicted_ms / timing.ms - 1) if predicted_ms and comparable else None,
        uncorrected_ms=timing.uncorrected_ms,
        median_ms=timing.median_ms,
        p90_ms=timing.p90_ms,
        batch_size=conditions.batch_size,
        comparable=comparable,
        differences=tuple(table.conditions.differences(conditions) if table else ()),
        conditions=conditions,
    )


def paced_frames(fps: float | None, max_seconds: float, ships: bool) -> int:
    """How many the plain loop has. `fps` is that of the budget."""
    if not (fps or ships):
        return 0
    wanted = _SOME_FRAMES if not fps else _VERDICT_FRAMES if ships else _GUIDING_FRAMES
    return min(wanted, max(math.ceil(max_seconds * (fps or USUAL_FPS) / 2), _FEWEST_FRAMES))


def with_pace(found: Measurement, times_ms: Sequence[float]) -> Measurement:
    """With what a plain loop gave."""
    if not times_ms:
        return found
    fps, (median_ms, p90_ms) = found.conditions.fps, np.quantile(times_ms, [0.5, 0.9])
    found = found.replace(paced_ms=median_ms, paced_p90_ms=p90_ms, paced_fps=fps or USUAL_FPS)
    if not fps:
        return found
    assured_ms = _assured_ms(times_ms)
    return found.replace(
        measured_ms=found.measured_ms if found.comparable else median_ms,
        uncorrected_ms=found.uncorrected_ms if found.comparable else median_ms,
        median_ms=median_ms,
        p90_ms=p90_ms,
        assured_ms=assured_ms,
    )


def _assured_ms(times_ms: Sequence[float]) -> float:
    """The 90th percentile of the worst part of the loop, and never close to that of all."""
    parts = np.array_split(times_ms, max(len(times_ms) // _FRAMES_OF_A_PART, 1))
    worst_ms = max(float(np.quantile(part, 0.9)) for part in parts)
    return max(worst_ms, _LATER_LOOPS * float(np.quantile(times_ms, 0.9)))


def measure_runner(
    backend: Backend,
    runner: Runner,
    table: Table | None,
    predicted_ms: float | None,
    max_seconds: float | None = None,
    ships: bool = False,
) -> Measurement:
    """What `ships` is also timed at a camera's pace, even if its budget is not for one."""
    timer, fps, seconds = (
        timer_for(backend, table),
        backend.settings.fps,
        max_seconds or _DEFAULT_SECONDS,
    )
    timing = (paced_timing if fps else quiet_timing)(timer, runner, seconds)
    warn_of_drift(timing.ms / timing.uncorrected_ms - 1)
    loop_ms = plain_loop_ms(backend, runner, fps or USUAL_FPS, paced_frames(fps, seconds, ships))
    return with_pace(measurement_of(timer, timing, table, predicted_ms), loop_ms)


def predicted_if_priced(architecture: Architecture, table: Table | None) -> float | None:
    """A network outside the table's space can still be timed."""
    try:
        return predict(architecture, table).predicted_ms if table else None
    except DensenasError as error:
        log.warning("No prediction. %s", error)
        return None


def predicted_only(table: Table, predicted_ms: float | None, *reasons: str) -> Measurement:
    return not_measured(table.conditions, predicted_ms, reasons)


def not_measured(
    conditions: Conditions, predicted_ms: float | None, reasons: tuple[str, ...] = _TURNED_OFF
) -> Measurement:
    return Measurement(
        predicted_ms=predicted_ms,
        batch_size=conditions.batch_size,
        differences=reasons,
        conditions=conditions,
    )


def measure_with(
    table: Table | None,
    settings: BackendSettings | None,
    measure: Callable[[Backend], Measurement],
    predicted_ms: float | None,
) -> Measurement:
    """Away from the table's device, the result is the prediction."""
    try:
        with backend_for(table, settings) as backend:
            return measure(backend)
    except AwayError as away:
        assert table is not None
        log.info("Predicted only: %s", away)
        return predicted_only(table, predicted_ms, str(away))


def measure_under(
    table: Table | None,
    load: Callable[[Backend], Runner],
    predicted_ms: float | None = None,
    max_seconds: float | None = None,
) -> Measurement:
    """Time what `load` gives, under the table's conditions."""

    def measure(backend: Backend) -> Measurement:
        return measure_runner(backend, load(backend), table, predicted_ms, max_seconds)

    return measure_with(table, None, measure, predicted_ms)


def add_to_run(run: RunFolder | None, table: Table | None, result: Measurement) -> None:
    """If the run has a table, only a measurement on its scale can be set against the budget."""
    if run is None or result.measured_ms is None:
        return
    own = table_of(run)
    if own and own.conditions.frame_differences(result.conditions):
        return
    if own is None or (table and own.content_hash == table.content_hash and result.comparable):
        result.replace(layers=()).save(run.measurement)
