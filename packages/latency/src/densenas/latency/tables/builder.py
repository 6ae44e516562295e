"""Building a table: measure what it lacks, save as it goes, calibrate."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.ops.layers import Layer, Segment
from densenas.core.progress import Progress
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.files import exclusive
from densenas.core.storage.writing import StrPath
from densenas.latency.backends import open_backend, preferred_backend
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.pace import PacedTimer
from densenas.latency.tables.calibration import calibrate, fit_to_sizes
from densenas.latency.tables.multi_gpu import check_identical, time_on_cards
from densenas.latency.tables.table import (
    INT8_SPEED_UP,
    LACKED_TENSORRT,
    LAUNCH_BOUND,
    Pace,
    Table,
)
from densenas.latency.tables.work import Work, reference_networks
from densenas.latency.timer import Job, Scale, Timer, Timing

_RETIMING_SHARE = 0.1
_EXTRA_SECONDS = 1.0

Save = Callable[[Scale, Mapping[str, Timing]], None]


def build_table(
    space: AnySpace,
    out: StrPath = "lut.json",
    settings: BackendSettings | None = None,
    *,
    more_gpus: Sequence[int] = (),
    max_seconds: float | None = None,
    force: bool = False,
) -> Table:
    """Measure the ops of a space into a calibrated table. Called again, it adds what `out` lacks.

    Raises `DensenasError` if the backend does not run here, or `out` was measured under other
    conditions.

    Args:
        more_gpus: Further cards, identical to the first, that share the work.
        max_seconds: The time to spend on sampling. By default it follows the amount of work.
        force: Measure everything again.
    """
    path, settings = Path(out), settings or BackendSettings()
    if path.exists() and not force:
        # These were chosen for the table, and choosing again might not agree.
        kept = Table.load(path).settings
        settings = settings.replace(
            layout=settings.layout or kept.layout,
            int8_form=settings.int8_form or kept.int8_form,
            frame_size=settings.frame_size or kept.frame_size,
            fps=settings.fps or kept.fps,
        )
    with open_backend(settings) as backend, exclusive(path):
        check_identical(backend, more_gpus)
        space = space.for_int8(backend.int8_form)
        log.info("Measuring %s at %s with %s.", space.name, space.inputs, backend.conditions)
        old = Table.load(path) if path.exists() and not force else None
        table = _continued(old, space, backend, path) if old else _empty(space, backend)
        if not table.complete:
            # A finished table stays as it is until the one that replaces it is finished too.
            draft = path.with_name(f"{path.name}.partial")
            if draft.exists():
                table = _resumed(Table.load(draft), table)
            saved_in = draft if path.exists() and (old is None or old.complete) else path
            table = _fill(table, backend, more_gpus, max_seconds, saved_in)
            table.save(path)
            draft.unlink(missing_ok=True)
        elif table != old:
            table.save(path)
    table.warn_if_unreliable()
    for notice in filter(None, (table.launch_notice, table.int8_notice)):
        log.warning("%s", notice)
    return table


def _empty(space: AnySpace, backend: Backend) -> Table:
    stands_in = preferred_backend(backend.settings).name != backend.name
    return Table(
        space=space,
        conditions=backend.conditions,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        gpu_index=backend.settings.gpu,
        complete=False,
        environment={LACKED_TENSORRT: 1} if backend.card and stands_in else {},
        has_novelty=True,
        has_nms=space.finds_boxes,
        references=reference_networks(space),
        entries={},
    )


def _continued(old: Table, space: AnySpace, backend: Backend, path: Path) -> Table:
    changes = old.conditions.differences(backend.conditions)
    changes += old.conditions.frame_differences(backend.conditions)
    if not space.extends(old.space):
        changes.append(f"input was {old.space.inputs}, now {space.inputs}")
    if changes:
        raise DensenasError(
            f"{path} was measured under other conditions: {'; '.join(changes)}. Choose another "
            "--out, or replace it with --force."
        )
    whole = all(segment.key in old.entries for segment in space.segments())
    new = old.replace(space=space, complete=old.complete and whole)
    return old if new == old else new


def _resumed(draft: Table, table: Table) -> Table:
    old, new = draft.conditions, table.conditions
    same = draft.space == table.space and not (old.differences(new) or old.frame_differences(new))
    return draft if same and table.entries.keys() <= draft.entries.keys() else table


def _fill(
    start: Table,
    backend: Backend,
    more_gpus: Sequence[int],
    max_seconds: float | None,
    draft: Path,
) -> Table:
    table, work = start, Work(start)
    ops, graphs = work.ops, work.graphs
    timer = Timer(backend, [network.whole for network in start.references], start.scale)
    began_s = backend.now_s()
    with Progress("Measuring the table", len(graphs), "graphs") as bar:

        def save(scale: Scale, timings: Mapping[str, Timing]) -> None:
            nonlocal table
            entries = {op.key: e for op, framed in ops.items() if (e := framed.entry(timings))}
            bound = [
                timings[f.graph.key].launch_bound for op, f in ops.items() if op.key in entries
            ]
            launches = {LAUNCH_BOUND: float(np.mean(bound))} if backend.card and bound else {}
            table = start.replace(
                scale=scale,
                entries=start.entries | entries,
                networks=(*start.networks, *work.timed_networks(timings)),
                environment=start.environment | backend.monitor.readings | launches,
                warnings=tuple(dict.fromkeys((*start.warnings, *backend.warnings))),
            )
            table.save(draft)
            sampling_s = backend.now_s() - began_s - timer.loading_s
            bar.update(len(timings) - bar.done, work.left_s(timings, timer.loading_s, sampling_s))

        budget_s = max_seconds or timer.default_budget_s(graphs)
        if more_gpus:
            time_on_cards(timer, graphs, more_gpus, budget_s, save)
        else:
            _time_here(timer, graphs, budget_s, save, not max_seconds)
    if backend.int8_form:
        table = table.replace(
            environment={**table.environment, INT8_SPEED_UP: _int8_speed_up(timer)}
        )
    if backend.settings.fps:
        timer = PacedTimer(backend, timer.references, start.pace.scale if start.pace else None)
        table = _with_paced_networks(table, work, timer, max_seconds)
    if backend.settings.frame_size:
        table = table.replace(resizing_ms=_resizing_ms(timer, table.space) | table.resizing_ms)
    return calibrate(table.replace(complete=True))


def _with_paced_networks(
    table: Table, work: Work, timer: PacedTimer, max_seconds: float | None
) -> Table:
    """Ops are timed back to back. The calibration on these networks makes their sum a paced one."""
    if not (graphs := [whole for whole, _ in work.networks.values()]):
        return table
    log.info("Timing %d whole networks at %g frames a second.", len(graphs), table.conditions.fps)
    budget_s = max_seconds or timer.default_budget_s(graphs)
    timer.time([*map(timer.job, graphs)], budget_s, at_least=1)
    timed = work.timed_networks(timer.timings(graph.key for graph in graphs))
    pace = table.pace or Pace(scale=timer.scale, tail_ratio=timer.tail_ratio())
    return table.replace(networks=(*table.networks, *timed), pace=pace)


def _resizing_ms(timer: Timer, space: AnySpace) -> dict[str, float]:
    """A tiny network is timed with the way from a frame, and without it."""
    pairs = {}
    for shape in space.input_shapes:
        layers = Layer("conv_k3", shape.channels, 8, 2), Layer("pool", 8, 8)
        tiny = Segment(shape, (*layers, Layer("classifier", 8, space.classes)))
        pairs[f"{shape.height}x{shape.width}"] = timer.budgeted_job(tiny), timer.job(tiny)
    jobs = [job for pair in pairs.values() for job in pair]
    timer.time(jobs, _EXTRA_SECONDS * len(pairs))
    timings = timer.timings(job.key for job in jobs)
    return {size: max(timings[a.key].ms - timings[b.key].ms, 0.0) for size, (a, b) in pairs.items()}


def _int8_speed_up(timer: Timer) -> float:
    """The same backend runs a graph without rounding in FP32."""
    load = partial(timer.backend.load, in_floats=True)
    jobs = [Job(f"FP32 {n}", partial(load, net)) for n, net in enumerate(timer.references)]
    timer.time(jobs, _EXTRA_SECONDS)
    floats_ms = [timing.ms for timing in timer.timings(job.key for job in jobs).values()]
    return float(np.median(np.divide(floats_ms, timer.scale.references_ms)))


def _time_here(
    timer: Timer, graphs: list[Segment], budget_s: float, save: Save, patient: bool
) -> None:
    keys = [graph.key for graph in graphs]

    def report() -> None:
        save(timer.scale, timer.timings(keys))

    timer.time(list(map(timer.job, graphs)), (1 - _RETIMING_SHARE) * budget_s, report)
    timings = timer.timings(keys)
    if patient and (disturbed := [graph for graph in graphs if not timings[graph.key].quiet]):
        # These would put the whole table in doubt, and with it every verdict.
        timer.time(list(map(timer.job, disturbed)), 2 * budget_s, report, at_least=0)
    suspects = _outliers(graphs, timer.timings(keys))
    timer.time(list(map(timer.job, suspects)), _RETIMING_SHARE * budget_s, report)
    report()


def _outliers(graphs: list[Segment], timings: Mapping[str, Timing]) -> list[Segment]:
    """Graphs far slower than their size suggests. They may be right: they are only timed again."""
    if len(graphs) < 10:
        return []
    times_ms = [timings[graph.key].ms for graph in graphs]
    excess = 1 - np.array([*map(fit_to_sizes(graphs, times_ms), graphs)]) / times_ms
    limit = max(0.05, 3.5 * float(np.median(np.abs(excess))))
    return [graph for graph, over in zip(graphs, excess, strict=True) if over > limit]
