"""The report's plots, as SVG. None of them holds the user's text."""

import base64
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from densenas.latency.measuring.validation import draw_agreement
from densenas.pipeline.report.contents import RunContents
from densenas.train.engine.loop import History

_BLUE, _ORANGE, _GREEN, _GREY = "#1f63b5", "#d9600f", "#17703a", "#8a929c"


@dataclass(frozen=True)
class Chart:
    title: str
    uri: str


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.2, 3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    axes.grid(color="0.93")
    axes.set_axisbelow(True)
    return axes


def _finished(title: str, axes: Axes) -> Chart:
    if len(axes.get_legend_handles_labels()[1]) > 1:
        axes.legend(frameon=False, fontsize=9)
    figure, buffer = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.hashsalt": "densenas"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode())


def _curves(title: str, history: History, y_label: str, series: Mapping[str, str]) -> Chart:
    axes = _axes("Step", y_label)
    for (key, label), colour in zip(series.items(), (_BLUE, _ORANGE), strict=False):
        steps, values = zip(*((row["step"], row[key]) for row in history), strict=True)
        axes.plot(steps, values, ".-", color=colour, markersize=3, label=label)
    if len(series) > 1:
        axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    return _finished(title, axes)


def learning(contents: RunContents) -> Iterator[Chart]:
    if history := contents.search_history:
        unit = "ms" if contents.table else "Million MACs"
        yield _curves("Supernet loss", history, "Training loss", {"loss": ""})
        yield _curves(
            "Derived network, inherited weights",
            history,
            "Right in a validation batch (%)",
            {"top1": ""},
        )
        yield _curves(
            "Cost", history, unit, {"expected_cost": "Expected", "derived_cost": "Derived"}
        )
        decided = {"alpha_decided": "Ops (α)", "beta_decided": "Connections (β)"}
        yield _curves("How decided the search is", history, "0 as at the start, 1 certain", decided)
    if contents.train_history:
        yield _curves("Training", contents.train_history, "Training loss", {"loss": ""})


def alternatives(contents: RunContents) -> Iterator[Chart]:
    def cost(measured_ms: float | None, predicted_ms: float | None, macs: int) -> float:
        return measured_ms or predicted_ms or macs / 1e6

    if front := contents.front:
        unit = "Latency (ms)" if front.points[0].predicted_ms else "Million MACs"
        axes = _axes(unit, f"Validation {front.points[0].inherited_score.metric} (%)")
        costs = [cost(p.measured_ms, p.predicted_ms, p.macs) for p in front.points]
        axes.plot(
            costs, [point.inherited_score.percent for point in front.points], "o-", color=_BLUE
        )
        yield _finished("The front, with inherited weights", axes)
    if comparison := contents.comparison:
        axes = _axes(
            "Latency (ms)" if comparison.batch_size else "Million MACs",
            f"Test {comparison.contenders[0].score.metric} (%)",
        )
        kinds = [
            ("random", "Random", _GREY),
            ("mobilenet-v2", "MobileNetV2", _ORANGE),
            ("parent", "Whole parent", _ORANGE),
            ("distilled-parent", "Whole parent, distilled", _GREEN),
            ("found", "Found", _BLUE),
        ]
        for kind, label, colour in kinds:
            if members := [one for one in comparison.contenders if one.kind == kind]:
                costs = [cost(one.measured_ms, one.predicted_ms, one.macs) for one in members]
                axes.scatter(
                    costs, [one.score.percent for one in members], color=colour, label=label
                )
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
        yield _finished("Baselines, trained with one recipe", axes)


def inspection(contents: RunContents) -> Iterator[Chart]:
    found = contents.train and contents.train.inspection
    if not (found and found.defects and found.good_images):
        return
    axes, shipped = _axes("Missed defects (%)", "False alarms (%)"), found.shipped
    missed = [rates.missed_percent for rates in found.curve]
    low, high = np.array([rates.false_alarm_interval for rates in found.curve]).T
    axes.fill_between(
        np.array(missed), low, high, step="post", color=_BLUE, alpha=0.15, linewidth=0
    )
    alarms = np.array([rates.false_alarm_percent for rates in found.curve])
    axes.step(np.array(missed), alarms, where="post", color=_BLUE, label="Any threshold")
    point = np.array([[shipped.missed_percent], [shipped.false_alarm_percent]])
    spans = np.abs(np.array([shipped.missed_interval, shipped.false_alarm_interval]) - point)
    across, up = spans[..., None]
    axes.errorbar(point[0], point[1], up, across, "o", color=_ORANGE, capsize=3, label="Shipped")
    axes.set(xlim=(-2, 102), ylim=(-2, 102))
    yield _finished("What fewer misses cost, with 95% intervals", axes)


def evidence(contents: RunContents) -> Iterator[Chart]:
    table = contents.table
    if table and table.complete and table.networks:
        fitted, held_out = (
            [(n.ms, table.network_ms(n.architecture)) for n in table.networks if n.held_out == held]
            for held in (False, True)
        )
        axes = _axes("", "")
        draw_agreement(axes, [("Used in the fit", _GREY, fitted), ("Held out", _BLUE, held_out)])
        yield _finished("Predicted against measured", axes)
