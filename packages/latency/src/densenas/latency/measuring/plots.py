"""Predicted against measured latency, as a plot."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from densenas.core.errors import DensenasError
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.latency.measuring.validation import Validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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

    Args:
        validation: What `validate` returned.
        out: The picture to write. Its suffix is `.png`, `.svg` or `.pdf`.

    Raises:
        DensenasError: The suffix is another, or the file cannot be written.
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
