"""Results as lines of text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from densenas.core.arch import Architecture
    from densenas.export.record import Export
    from densenas.latency.measurement import Measurement
    from densenas.latency.table import Table
    from densenas.search.derivation.records import Derived
    from densenas.search.engine.scoring import Evaluation

_LISTED_CLASSES = 20


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def field(name: str, value: object) -> str:
    return f"{name:<12}{value}"


def ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g} ms"


def size(network: Architecture) -> str:
    return f"{network.macs / 1e6:,.1f} million MACs, {network.params:,} parameters"


def network(architecture: Architecture) -> list[str]:
    blocks = [field("", block) for block in architecture.blocks]
    return [
        field("Network", f"{size(architecture)}, for {architecture.input_shape} input"),
        *blocks,
    ]


def measurement(result: Measurement) -> list[str]:
    verdict = f"{(result.budget or '').capitalize()}. {result.budget_note}"
    return [*_times(result), *([field("Budget", verdict)] if result.budget else [])]


def _times(result: Measurement) -> list[str]:
    predicted = ms(result.predicted_ms) if result.predicted_ms else "- (no table prices it)"
    lines = [field("Timed with", result.conditions), field("Predicted", predicted)]
    if result.measured_ms is None:
        return [*lines, field("Measured", f"- (predicted only: {'; '.join(result.differences)})")]
    raw = f"raw median {ms(result.median_ms)}, p90 {ms(result.p90_ms)}"
    note = raw if result.comparable else f"uncorrected; {raw}"
    lines.append(field("Measured", f"{ms(result.measured_ms)} ({note})"))
    if result.error_percent is not None:
        lines.append(field("Error", f"{result.error_percent:+.1f}%"))
    elif result.differences:
        lines.append(field("Error", f"- (not comparable: {'; '.join(result.differences)})"))
    return lines


def table(found: Table) -> list[str]:
    space, error = found.space, found.error
    stated = "not stated"
    if error:
        stated = (
            f"mean {error.mean_percent:.1f}% on {error.networks} held-out networks; about 95% "
            f"within {error.bound_percent:.1f}%"
        )
    conditions = found.conditions
    details = {**conditions.versions, **conditions.options, **found.environment}
    return [
        field(
            "Space",
            f"{space.name}, {space.inputs} input, {space.classes} classes",
        ),
        field("Timed with", conditions),
        field(
            "", ", ".join(f"{key} {value}" for key, value in details.items()) or conditions.method
        ),
        field("Entries", f"{len(found.entries)}{'' if found.complete else ' (unfinished)'}"),
        field("Error", stated),
        *(field("Unreliable", doubt) for doubt in found.doubts),
        *([field("Launches", found.launch_notice)] if found.launch_notice else []),
        field("Made", f"{found.created}, hash {found.content_hash[:12]}"),
    ]


def parent(name: str | None) -> list[str]:
    return [field("Parent", name)] if name else []


def budget(result: Derived) -> list[str]:
    unit = "million MACs" if result.batch_size is None else f"ms at batch {result.batch_size}"
    margin = f"{result.margin_percent:.1f}% margin"
    return [field("Target", f"{result.target:g} {unit}, {margin}")] if result.target else []


def derived(result: Derived) -> list[str]:
    lines = [*parent(result.parent), *network(result.architecture), *budget(result)]
    if result.measurement:
        lines += measurement(result.measurement)
    elif result.predicted_ms:
        only = f"{ms(result.predicted_ms)} at batch {result.batch_size} (predicted only)"
        lines.append(field("Predicted", only))
    inherited = f"{result.inherited_top1:.1f}% on validation images, with inherited weights"
    return [*lines, field("Accuracy", inherited)]


def accuracy(result: Evaluation) -> list[str]:
    scores = (
        f"top-1 {result.top1:.2f}%, top-5 {result.top5:.2f}%, balanced {result.balanced_top1:.2f}%"
    )
    left_out = f" ({result.unreadable_images} unreadable)" if result.unreadable_images else ""
    return [field("Accuracy", f"{scores} on {result.images} test images{left_out}")]


def evaluation(result: Evaluation) -> list[str]:
    """With recall and the confusion matrix, or for many classes the worst recalls."""
    recall = {
        name: "-" if value is None else f"{value:.1f}%" for name, value in result.recall.items()
    }
    if result.confusion is None or len(recall) > _LISTED_CLASSES:
        worst = sorted((v, name) for name, v in result.recall.items() if v is not None)[:5]
        lowest = ", ".join(f"{name} {recall[name]}" for _, name in worst)
        return [*accuracy(result), field("Worst", lowest)]
    head = ["", "True class", "Recall", "Taken for:", *range(len(recall))]
    rows = [
        [number, name, recall[name], "", *result.confusion[number]]
        for number, name in enumerate(recall)
    ]
    return [*accuracy(result), *columns([head, *rows])]


def export(result: Export) -> list[str]:
    weights = "" if result.trained else " (untrained: the weights are random)"
    return [
        field("Written", result.path + weights),
        field(
            "Parity", f"differs from torch by {result.parity_error:.1e} of the logits' variation"
        ),
        *measurement(result),
    ]
