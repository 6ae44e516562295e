"""Where a model's time goes, and how several compare, as lines of text."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from densenas.cli.text import columns, field
from densenas.core.progress import ms_text

if TYPE_CHECKING:
    from densenas.latency import Measurement, SideBySide

_LISTED_NODES, _LISTED_OPS, _NAME_LETTERS = 25, 8, 60


def _of_layers(result: Measurement) -> list[str]:
    from densenas.latency.measuring.layers import UNPLACED

    rows = [["Layer", "Predicted", "Measured", "Share", "Error"]]
    for one in result.layers:
        error = f"{one.predicted_ms - one.measured_ms:+.3f} ms" if one.predicted_ms else "-"
        times = ms_text(one.predicted_ms), ms_text(one.measured_ms)
        rows.append([one.layer, *times, f"{one.share:.1%}", error])
    lines = columns(rows if result.predicted_ms else [[row[0], *row[2:4]] for row in rows])
    if result.layers[-1].layer == UNPLACED:
        lines.append(
            "The time that is not placed is in kernels that the runtime names after no layer, or "
            "after several. It is missing from the layers above."
        )
    return lines


def _of_nodes(result: Measurement) -> list[str]:
    """The slowest, in running order."""
    least = sorted((one.share for one in result.layers), reverse=True)[:_LISTED_NODES][-1]
    shown = [one for one in result.layers if one.share >= least][:_LISTED_NODES]
    rows = [
        [n.layer[-_NAME_LETTERS:], n.op, ms_text(n.measured_ms), f"{n.share:.1%}"] for n in shown
    ]
    lines = columns([["Node", "Op", "Measured", "Share"], *rows])
    if others := len(result.layers) - len(shown):
        rest = 1 - sum(one.share for one in shown)
        lines.append(f"The other {others:,} nodes take {rest:.1%}. --json lists them all.")
    shares: Counter[str] = Counter()
    for one in result.layers:
        shares.update({one.op: round(1e6 * one.share)})
    if all(op and " " not in op for op in shares):  # A part of several ops has no share for each.
        most = shares.most_common(_LISTED_OPS)
        lines.append(field("By op", ", ".join(f"{op} {n / 1e6:.0%}" for op, n in most)))
    return lines


def layers(result: Measurement) -> list[str]:
    if not result.layers:
        return []
    are_nodes = any(one.op for one in result.layers) or len(result.layers) > 4 * _LISTED_NODES
    return (_of_nodes if are_nodes else _of_layers)(result)


def side_by_side(result: SideBySide) -> list[str]:
    models, lines = result.models, []
    for one in models:
        lines += [field("Layers of", one.source), *layers(one), ""] * bool(one.layers)
    head = [
        "Model",
        "Back to back",
        "Ratio",
        f"At {models[0].paced_fps:g} frames a second",
        "Ratio",
    ]
    rows = [[*head, "Nine in ten", "Budget"]]
    for one in models:
        plain = (
            ["-", "-"] if one.conditions.fps else [ms_text(one.uncorrected_ms), f"{one.ratio:.2f}x"]
        )
        paced = ms_text(one.paced_ms), f"{one.paced_ratio:.2f}x", ms_text(one.paced_p90_ms)
        rows.append([one.source, *plain, *paced, one.budget or "-"])
    judged = [one for one in models if one.budget]
    lines += columns(rows if judged else [row[:-1] for row in rows])
    conditions = dict.fromkeys(str(one.conditions) for one in models)
    lines += [field("" if n else "Timed with", text) for n, text in enumerate(conditions)]
    if judged:
        which = "that pace" if judged[0].conditions.fps else "calls back to back"
        lines.append(f"The verdicts are for {which}.")
    return lines
