"""Timing the models that a user names: one by itself, or several side by side."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from densenas.core.errors import DensenasError
from densenas.core.progress import Progress
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.measuring.devices import AwayError, backend_for, timer_for
from densenas.latency.measuring.measurement import (
    Measurement,
    add_to_run,
    measure_runner,
    measure_with,
    measurement_of,
    paced_frames,
    seconds_for_measuring,
    with_pace,
)
from densenas.latency.measuring.subjects import Subject, subject_of
from densenas.latency.measuring.verdict import target_of
from densenas.latency.pace import USUAL_FPS, plain_loop_ms
from densenas.latency.tables.table import Table
from densenas.latency.timer import Job, Timer
from densenas.latency.timing.runner import Runner

_MOST_MODELS = 32
# Models of two runtimes cannot share a round, so each runtime's rounds come in short turns.
_TURNS, _TOGETHER_S = 12, 9.0
_PACED_TURNS = 3


def measure(
    source: StrPath | Architecture,
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
    layers: bool = False,
) -> Measurement:
    """Time a whole network, or only predict it away from the table's device. A run stores this.

    For a run in INT8, its exported file is timed, since that may keep some layers in FP32. Raises
    `DensenasError` if the source is unknown or damaged, or the backend does not run here.

    Args:
        source: An ONNX or LiteRT file, an engine, or whatever `load_architecture` takes.
        table: The table that predicts, and whose conditions are used. By default, a run's own.
        settings: Conditions to use instead of the table's.
        max_seconds: The longest wait for a quiet spell. By default 30, or 120 with a budget.
        input_size: One side, or (height, width), in place of the network's own.
        target_ms: A budget to judge the measurement against. By default, that of the run.
        layers: Also say where the time goes.
    """
    target, it = target_of(source, target_ms), subject_of(source, table, settings, input_size)
    seconds = max_seconds or seconds_for_measuring(target is not None)

    def on(backend: Backend) -> Measurement:
        runner = it.timed.load_budgeted(backend)
        found = measure_runner(backend, runner, it.table, it.predicted_ms, seconds, True)
        found = found.fed_by(runner)
        return it.with_layers(found, backend) if layers else found

    result = it.judged(measure_with(it.table, it.settings, on, it.predicted_ms), target)
    add_to_run(it.run, it.table, result)
    return result


class Compared(Measurement):
    """`ratio` and `paced_ratio` are its times over those of the first model."""

    source: str
    ratio: float
    paced_ratio: float


class SideBySide(Record):
    models: tuple[Compared, ...]


def _timers(subjects: Sequence[Subject], stack: ExitStack) -> list[Timer]:
    """Models under the same conditions share one."""
    timers: dict[tuple[str | None, BackendSettings | None], Timer] = {}
    keys = [(it.table.content_hash if it.table else None, it.settings) for it in subjects]
    for key, it in zip(keys, subjects, strict=True):
        try:
            if key not in timers:
                timers[key] = timer_for(
                    stack.enter_context(backend_for(it.table, key[1])), it.table
                )
        except AwayError as away:
            raise DensenasError(f"Cannot time them here: {away}. Or give --backend.") from None
    if len({timer.backend.settings.fps for timer in timers.values()}) > 1:
        raise DensenasError("These models are meant for different paces. Give one --fps for all.")
    return [timers[key] for key in keys]


def _in_turns(
    subjects: Sequence[Subject], timers: Sequence[Timer], seconds: float
) -> list[Measurement]:
    runners = [it.timed.load_budgeted(t.backend) for it, t in zip(subjects, timers, strict=True)]

    def loaded(runner: Runner, index: int) -> Job:
        return Job(str(index), lambda: runner)

    jobs, fps = [*map(loaded, runners, range(len(runners)))], timers[0].backend.settings.fps
    loops_ms: list[list[float]] = [[] for _ in jobs]
    frames = math.ceil(paced_frames(fps, seconds, ships=True) / _PACED_TURNS)
    turns = _PACED_TURNS if fps else _TURNS
    with Progress("Timing them", turns + _PACED_TURNS, "turns") as bar:
        for _ in range(turns):
            for timer in dict.fromkeys(timers):
                own = [job for job, its in zip(jobs, timers, strict=True) if its is timer]
                timer.time(
                    own, min(seconds, _TOGETHER_S) / turns * len(own) / len(jobs), at_least=1
                )
            bar.update()
        for _ in range(_PACED_TURNS):
            for runner, timer, times_ms in zip(runners, timers, loops_ms, strict=True):
                pace = timer.backend.settings.fps or USUAL_FPS
                times_ms += plain_loop_ms(timer.backend, runner, pace, frames)
            bar.update()
    found = (
        with_pace(measurement_of(t, t.timings([job.key])[job.key], it.table, it.predicted_ms), ms)
        for it, t, job, ms in zip(subjects, timers, jobs, loops_ms, strict=True)
    )
    return [*map(Measurement.fed_by, found, runners)]


def measure_together(
    sources: Sequence[StrPath],
    table: Table | None = None,
    settings: BackendSettings | None = None,
    *,
    max_seconds: float | None = None,
    input_size: InputSize = None,
    target_ms: float | None = None,
    layers: bool = False,
) -> SideBySide:
    """Time several models in turns, so that a slow spell hits all alike. No run stores this.

    The arguments are those of `measure`. A file with its input size built in keeps that.
    """
    if not 0 < len(sources) <= _MOST_MODELS:
        raise DensenasError(f"Give from 1 to {_MOST_MODELS} models at once.")
    targets = [target_of(source, target_ms) for source in sources]
    subjects = [subject_of(source, table, settings, input_size, True) for source in sources]
    with ExitStack() as stack:
        timers = _timers(subjects, stack)
        found = _in_turns(subjects, timers, max_seconds or seconds_for_measuring())
        if layers:
            backends = (timer.backend for timer in timers)
            found = [*map(Subject.with_layers, subjects, found, backends)]
        del timers  # Their memory must go while a card's context is still current.
    times_ms = [(one.uncorrected_ms or 0, one.paced_ms or 0) for one in found]
    return SideBySide(
        models=tuple(
            Compared(
                **dict(it.judged(one, target)),
                source=str(source),
                ratio=ms / times_ms[0][0],
                paced_ratio=paced_ms / times_ms[0][1],
            )
            for source, it, one, target, (ms, paced_ms) in zip(
                sources, subjects, found, targets, times_ms, strict=True
            )
        )
    )
