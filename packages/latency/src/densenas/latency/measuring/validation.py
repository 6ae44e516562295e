"""Scoring a table on fresh random networks, and plotting the result."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.progress import Progress
from densenas.core.spaces.distribution import spread_networks
from densenas.core.spaces.encoding import Array, Encoding
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.latency.conditions import Conditions
from densenas.latency.measuring.devices import AwayError, table_backend, timer_for
from densenas.latency.measuring.measurement import warn_of_drift
from densenas.latency.tables.table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_NETWORKS, _MAX_NETWORKS = 3, 2000
_MAX_REPEAT_ERROR_PERCENT = 5.0


class Scores(Record):
    """Errors are relative to the measured time. The `within` shares are fractions."""

    mape_percent: float
    worst_percent: float
    within_5_percent: float
    within_10_percent: float
    spearman: float


class Point(Record):
    predicted_ms: float
    measured_ms: float
    uncorrected_ms: float
    median_ms: float
    p90_ms: float
    macs: int


class Validation(Scores):
    """The calibrated table's scores, and those of its rivals on the same networks.

    `uncorrected` scores the table against times with no drift correction. `mac_baseline` is a line
    fitted to the scored networks themselves, which flatters it. `repeatability_percent` is the
    mean difference between two separate loadings and timings of one network.
    """

    uncorrected: Scores
    raw_sum: Scores
    mac_baseline: Scores
    repeatability_percent: float
    conditions: Conditions
    differences: tuple[str, ...]
    points: tuple[Point, ...]


def validate(
    table: Table, nets: int = 100, seed: int = 0, *, max_seconds: float | None = None
) -> Validation:
    """Score a table on `nets` random networks that it has never seen, across its latency range.

    `max_seconds` is the time to spend on sampling, which by default follows the amount of work.
    Raises `DensenasError` if the table's device is not at hand.
    """
    if not _MIN_NETWORKS <= nets <= _MAX_NETWORKS:
        raise DensenasError(f"Give --nets from {_MIN_NETWORKS} to {_MAX_NETWORKS}.")
    table.check_fits(table.space)
    encoding = Encoding(table.space)
    known = [*table.references, *(network.architecture for network in table.networks)]
    rng = np.random.default_rng(seed)
    networks = spread_networks(encoding, encoding.costs(table.cost_ms), nets, rng, known)
    if len(networks) < _MIN_NETWORKS:
        raise DensenasError("The space has too few networks that the table has not seen. Widen it.")
    graphs = [*map(table.graph_of, networks)]
    try:
        with table_backend(table) as backend:
            conditions, timer = backend.conditions, timer_for(backend, table)
            jobs = [timer.job(graphs[index]) for index in rng.permutation(len(graphs))]
            twins = {job.key: f"again: {job.key}" for job in jobs[: max(3, len(jobs) // 8)]}
            jobs += [replace(job, key=twins[job.key]) for job in jobs[: len(twins)]]
            keys = [job.key for job in jobs]
            with Progress("Validating", len(jobs), "networks") as bar:

                def advance() -> None:
                    bar.update(len(timer.timings(keys)) - bar.done)

                timer.time(jobs, max_seconds or timer.default_budget_s(graphs), advance)
    except AwayError as away:
        raise DensenasError(f"Cannot validate here: {away}. Run this on that device.") from None
    timings = timer.timings(keys)
    points = [
        Point(
            predicted_ms=table.network_ms(network),
            measured_ms=(timing := timings[graph.key]).ms,
            uncorrected_ms=timing.uncorrected_ms,
            median_ms=timing.median_ms,
            p90_ms=timing.p90_ms,
            macs=network.macs,
        )
        for network, graph in zip(networks, graphs, strict=True)
    ]
    predicted, measured, uncorrected, macs = np.array(
        [[p.predicted_ms, p.measured_ms, p.uncorrected_ms, p.macs] for p in points]
    ).T
    raw = np.array([sum(map(table.raw_ms, network.segments)) for network in networks])
    line = np.polynomial.Polynomial.fit(macs, measured, 1, w=1 / measured)
    repeats = [abs(timings[twin].ms / timings[key].ms - 1) for key, twin in twins.items()]
    repeatability_percent = 100 * float(np.mean(repeats))
    warn_of_drift(float(np.mean(measured / uncorrected)) - 1)
    if repeatability_percent > _MAX_REPEAT_ERROR_PERCENT:
        log.warning(
            "The device is too unsteady to score the table: two timings of one network differ by "
            "%.0f%% on average. Stop other work on it, and validate again.",
            repeatability_percent,
        )
    return Validation(
        **dict(score(predicted, measured)),
        uncorrected=score(predicted, uncorrected),
        raw_sum=score(raw, measured),
        mac_baseline=score(line(macs), measured),
        repeatability_percent=repeatability_percent,
        conditions=conditions,
        differences=tuple(table.conditions.differences(conditions)),
        points=tuple(points),
    )


def score(predicted: Array, measured: Array) -> Scores:
    from scipy.stats import spearmanr  # Slow to import, and only needed here.

    errors = 100 * np.abs(predicted / measured - 1)
    return Scores(
        mape_percent=errors.mean(),
        worst_percent=errors.max(),
        within_5_percent=(errors <= 5).mean(),
        within_10_percent=(errors <= 10).mean(),
        spearman=np.nan_to_num(spearmanr(predicted, measured).statistic),
    )


# A label, a colour, and each network's measured and predicted milliseconds.
Group = tuple[str, str, Sequence[tuple[float, float]]]


def plot_format(out: StrPath) -> str:
    kind = Path(out).suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf"):
        raise DensenasError(f"Cannot draw {out}. End its name in .png, .svg or .pdf.")
    return kind


def draw_agreement(axes: "Axes", groups: Sequence[Group]) -> None:
    """Each group's networks, over the band in which prediction is within 10% of measurement."""
    ends = np.array([0, 1.05 * max(max(pair) for *_, pairs in groups for pair in pairs)])
    axes.fill_between(ends, 0.9 * ends, 1.1 * ends, color="0.92", label="±10%")
    axes.plot(ends, ends, color="0.5", linewidth=0.8)
    for label, colour, pairs in groups:
        measured, predicted = np.reshape(pairs, (-1, 2)).T
        axes.scatter(measured, predicted, s=13, color=colour, label=label, zorder=3)
    axes.set(xlabel="Measured (ms)", ylabel="Predicted (ms)", xlim=ends, ylim=ends)


def plot_validation(validation: Validation, out: StrPath) -> None:
    """Draw predicted against measured latency.

    Raises `DensenasError` if `out` does not end in .png, .svg or .pdf, or cannot be written.
    """
    from matplotlib.figure import Figure  # Slow to import, and only needed here.

    figure = Figure(figsize=(5.5, 5.5), layout="constrained")
    axes = figure.subplots()
    pairs = [(point.measured_ms, point.predicted_ms) for point in validation.points]
    label = f"{len(pairs)} networks, mean error {validation.mape_percent:.1f}%"
    draw_agreement(axes, [(label, "#1f63b5", pairs)])
    axes.set_title(str(validation.conditions), fontsize=8, parse_math=False)
    axes.legend(loc="upper left", frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=plot_format(out), dpi=130)
    write_atomic(out, buffer.getvalue())
