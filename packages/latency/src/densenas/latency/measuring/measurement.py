"""Timing whole networks under a table's conditions, beside what the table predicts."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from densenas.core.errors import DensenasError, log
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.resolve import find_source
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.records import Document
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath
from densenas.core.time_limits import MEASURING_SHARE
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings, Conditions
from densenas.latency.measuring.devices import AwayError, backend_for, timer_for
from densenas.latency.measuring.shipped import (
    check_whole,
    is_exported,
    load_budgeted_file,
    shipped_int8,
)
from densenas.latency.measuring.steady_state import quiet_timing
from densenas.latency.measuring.verdict import MAX_CORRECTION, Budget, Target, judge, target_of
from densenas.latency.tables.prediction import predict
from densenas.latency.tables.table import Table, size_for, table_of
from densenas.latency.timing.runner import Runner

_DEFAULT_SECONDS = 30.0
# For a verdict, a quiet spell is waited for this many times as long.
_VERDICT_PATIENCE = 4
_TURNED_OFF = ("measuring was turned off",)
_STAND_IN = (
    "The run holds no INT8 file for these conditions, so this is the time with every layer in "
    "INT8. An exported file may keep some in FP32, and be slower: give that file to `latency "
    "measure`."
)


class Measurement(Document):
    """Milliseconds for one batch. Away from the table's device, only `predicted_ms` is set.

    `measured_ms` is on the table's scale when the two are `comparable`, and uncorrected otherwise.
    `differences` names what sets them apart. `budget` is the verdict on `target_ms`, and
    `budget_note` gives the reason and what to do next. If the conditions have a `frame_size`, every
    time is that of the whole path from a frame to an answer.
    """

    FORMAT: ClassVar[str] = "densenas-measurement"

    predicted_ms: float | None = None
    measured_ms: float | None = None
    error_percent: float | None = None
    uncorrected_ms: float | None = None
    median_ms: float | None = None
    p90_ms: float | None = None
    batch_size: int
    comparable: bool = False
    differences: tuple[str, ...] = ()
    conditions: Conditions
    target_ms: float | None = None
    budget: Budget | None = None
    budget_note: str | None = None

    def judged(self, target: Target | None, table: Table | None) -> Self:
        """With the verdict on `target`. The table's doubts count if it corrected this figure."""
        if target is None:
            return self.replace(target_ms=None, budget=None, budget_note=None)
        doubts = table.doubts if table and self.comparable else []
        budget, note = judge(
            target, self.measured_ms, self.median_ms, self.uncorrected_ms, self.conditions, doubts
        )
        return self.replace(target_ms=target.ms, budget=budget, budget_note=note)


def warn_of_drift(correction: float) -> None:
    if abs(correction) > MAX_CORRECTION:
        log.warning(
            "The device is running %s than when the table was built, so measured_ms was corrected "
            "by %+.0f%%. Stop other work on it, and measure again.",
            *("slower" if correction < 0 else "faster", 100 * correction),
        )


def seconds_for_measuring(deadline_s: float | None, for_verdict: bool = False) -> float:
    most_s = _DEFAULT_SECONDS * (_VERDICT_PATIENCE if for_verdict else 1)
    if deadline_s is None:
        return most_s
    return min(most_s, max(2.0, MEASURING_SHARE * (deadline_s - time.monotonic())))


def measure_runner(
    backend: Backend,
    runner: Runner,
    table: Table | None,
    predicted_ms: float | None,
    max_seconds: float | None = None,
) -> Measurement:
    timer = timer_for(backend, table)
    timing = quiet_timing(timer, runner, max_seconds or _DEFAULT_SECONDS)
    warn_of_drift(timing.ms / timing.uncorrected_ms - 1)
    comparable = bool(timer.references)
    if table and table.conditions.frame_differences(backend.conditions):
        predicted_ms = None
    return Measurement(
        predicted_ms=predicted_ms,
        measured_ms=timing.ms,
        error_percent=100 * (predicted_ms / timing.ms - 1) if predicted_ms and comparable else None,
        uncorrected_ms=timing.uncorrected_ms,
        median_ms=timing.median_ms,
        p90_ms=timing.p90_ms,
        batch_size=backend.settings.batch_size,
        comparable=comparable,
        differences=tuple(table.conditions.differences(backend.conditions) if table else ()),
        conditions=backend.conditions,
    )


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


def measure_under(
    table: Table | None,
    settings: BackendSettings | None,
    load: Callable[[Backend], Runner],
    predicted_ms: float | None,
    max_seconds: float | None = None,
) -> Measurement:
    """Time what `load` gives. Away from the table's device, the result is the prediction."""
    try:
        with backend_for(table, settings) as backend:
            return measure_runner(backend, load(backend), table, predicted_ms, max_seconds)
    except AwayError as away:
        assert table is not None
        log.info("Predicted only: %s", away)
        return predicted_only(table, predicted_ms, str(away))


def measure(
    source: StrPath | Architecture,
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
) -> Measurement:
    """Time a whole network, or only predict it away from the table's device. A run stores this.

    For a run in INT8, its exported file is timed, since that may keep some layers in FP32. Raises
    `DensenasError` if the source is unknown or damaged, or the backend does not run here.

    Args:
        source: An ONNX file, an engine, or whatever `load_architecture` takes.
        table: The table that predicts, and whose conditions are used. By default, a run's own.
        settings: Conditions to use instead of the table's.
        max_seconds: The longest wait for a quiet spell. By default 30, or 120 with a budget.
        input_size: One side, or (height, width), in place of the network's own.
        target_ms: A budget to judge the measurement against. By default, that of the run.
    """
    target = target_of(source, target_ms)
    max_seconds = max_seconds or seconds_for_measuring(None, target is not None)
    if not isinstance(source, Architecture) and is_exported(Path(source)):
        if not Path(source).is_file():
            raise DensenasError(f"No file {source}. Check the path.")
        check_whole(Path(source))
        load = partial(load_budgeted_file, Path(source), input_size=input_size)
        return measure_under(table, settings, load, None, max_seconds).judged(target, table)
    found = size_for(find_source(source), table, input_size)
    network, run = found.architecture, found.run
    table = table or table_of(found.home)
    predicted_ms = predicted_if_priced(network, table)
    wanted = settings or (table.conditions if table else BackendSettings())
    is_int8_model = wanted.precision == "int8" and found.model_path and not found.resized
    home = found.home if is_int8_model else None
    shipped = home and shipped_int8(home, wanted.backend, wanted.batch_size)

    def load_network(backend: Backend) -> Runner:
        if shipped:
            return load_budgeted_file(shipped, backend)
        how = None
        if found.model_path and not found.pretrained:
            header = load_header(found.model_path, ModelHeader)
            how = header.preprocessing.replace(input_size=network.input_size)
        return backend.load_budgeted(network.whole, how)

    result = measure_under(table, settings, load_network, predicted_ms, max_seconds)
    result = result.judged(target, table)
    if home and not shipped and any(home.path.glob("int8-*.safetensors")):
        log.warning("%s", _STAND_IN)
        return result.replace(budget="not confirmed", budget_note=_STAND_IN) if target else result
    add_to_run(run, table, result)
    return result


def add_to_run(run: RunFolder | None, table: Table | None, result: Measurement) -> None:
    """If the run has a table, only a measurement on its scale can be set against the budget."""
    if run is None or result.measured_ms is None:
        return
    own = table_of(run)
    if own and own.conditions.frame_differences(result.conditions):
        return
    if own is None or (table and own.content_hash == table.content_hash and result.comparable):
        result.save(run.measurement)
