"""Results as lines of text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from densenas.core.progress import ms_text

if TYPE_CHECKING:
    from densenas.core.spaces.architecture import Architecture
    from densenas.export.record import Export
    from densenas.label import Labels
    from densenas.latency.measuring.measurement import Measurement
    from densenas.latency.tables.table import Table
    from densenas.search import Data, DataCheck
    from densenas.search.records import Derived, SearchResult

_CHECKED_CLASSES, _LISTED_FILES = 50, 20


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def field(name: str, value: object) -> str:
    return f"{name:<12}{value}"


def pixels(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def size(network: Architecture) -> str:
    return f"{network.macs / 1e6:,.1f} million MACs, {network.params:,} parameters"


def network(architecture: Architecture) -> list[str]:
    summary = field("Network", f"{size(architecture)}, for {architecture.input_shape} input")
    return [summary, *(field("", block) for block in architecture.blocks)]


def measurement(result: Measurement) -> list[str]:
    verdict = f"{(result.budget or '').capitalize()}. {result.budget_note}"
    return [*_times(result), *([field("Budget", verdict)] if result.budget else [])]


def _times(result: Measurement) -> list[str]:
    predicted = ms_text(result.predicted_ms) if result.predicted_ms else "- (no table prices it)"
    lines = [field("Timed with", result.conditions), field("Predicted", predicted)]
    if result.measured_ms is None:
        return [*lines, field("Measured", f"- (predicted only: {'; '.join(result.differences)})")]
    raw = f"raw median {ms_text(result.median_ms)}, p90 {ms_text(result.p90_ms)}"
    note = raw if result.comparable else f"uncorrected; {raw}"
    lines.append(field("Measured", f"{ms_text(result.measured_ms)} ({note})"))
    if result.paced_ms and not result.conditions.fps:
        paced = f"{ms_text(result.paced_ms)} at {result.paced_fps:g} frames a second"
        lines.append(field("Paced", f"{paced} (the median; p90 {ms_text(result.paced_p90_ms)})"))
    if result.error_percent is not None:
        lines.append(field("Error", f"{result.error_percent:+.1f}%"))
    elif result.differences:
        lines.append(field("Error", f"- (not comparable: {'; '.join(result.differences)})"))
    return lines


def _tail(ratio: float) -> str:
    return f"It predicts medians. Nine frames in ten took up to {ratio:.2f} times their median."


def table(found: Table) -> list[str]:
    space, error = found.space, found.error
    stated = "not stated"
    if error:
        stated = (
            f"mean {error.mean_percent:.1f}% on {error.networks} held-out networks; about 95% "
            f"within {error.bound_percent:.1f}%"
        )
    conditions = found.conditions
    details = conditions.versions | conditions.options | conditions.system | found.environment
    listed = ", ".join(f"{key} {value}" for key, value in details.items())
    return [
        field("Space", f"{space.name}, {space.inputs} input, {space.classes} classes"),
        field("Timed with", conditions),
        field("", listed or conditions.method),
        field("Entries", f"{len(found.entries)}{'' if found.complete else ' (unfinished)'}"),
        field("Error", stated),
        *([field("Pace", _tail(found.pace.tail_ratio))] if found.pace else []),
        *(field("Unreliable", doubt) for doubt in found.doubts),
        *([field("Runtime", found.fallback_notice)] if found.fallback_notice else []),
        *([field("Launches", found.launch_notice)] if found.launch_notice else []),
        *([field("INT8", found.int8_notice)] if found.int8_notice else []),
        field("Made", f"{found.created}, hash {found.content_hash[:12]}"),
    ]


def parent(name: str | None) -> list[str]:
    return [field("Parent", name)] if name else []


def searched(found: SearchResult) -> list[str]:
    if not (score := found.supernet_score):
        return []
    said = f"{score.metric} {score.percent:.1f}% on validation images, before training"
    return [field("Searched", said)]


def budget(result: Derived) -> list[str]:
    unit = "million MACs" if result.batch_size is None else f"ms at batch {result.batch_size}"
    margin = f"{result.margin_percent:.1f}% margin"
    return [field("Target", f"{result.target:g} {unit}, {margin}")] if result.target else []


def derived(result: Derived) -> list[str]:
    lines = [*parent(result.parent), *network(result.architecture), *budget(result)]
    if result.measurement:
        lines += measurement(result.measurement)
    elif result.predicted_ms:
        only = f"{ms_text(result.predicted_ms)} at batch {result.batch_size} (predicted only)"
        lines.append(field("Predicted", only))
    if not (score := result.inherited_score):
        return lines
    inherited = f"{score.metric} {score.percent:.1f}% on validation images, with inherited weights"
    return [*lines, field("Accuracy", inherited)]


def exported_accuracy(result: Export) -> list[str]:
    if not (score := result.score):
        return []
    on = result.scored_on
    images = f", on {on.images:,} {'test' if on.own else 'other'} images" if on else ""
    lines = [
        field("Exported", f"{score.metric} {score.percent:.2f}% in {result.scored_with}{images}")
    ]
    rates = {
        "of the images are unknown": result.exported_unknown_percent,
        "of the defects are missed": result.exported_missed_percent,
        "of the good parts are rejected": result.exported_false_alarm_percent,
    }
    said = ", ".join(f"{rate:.1f}% {what}" for what, rate in rates.items() if rate is not None)
    return lines + [field("", f"There, {said}.")] * bool(said)


def frames(result: Export) -> list[str]:
    if not (result.frame_ms and result.frame_size):
        return []
    way = f"{ms_text(result.frame_ms)} from a frame of {pixels(result.frame_size)} to an answer"
    decoding = f"; decoding a JPEG adds {ms_text(result.decode_ms)}" * bool(result.decode_ms)
    return [field("Frame", way + decoding)]


def export(result: Export) -> list[str]:
    from densenas.core.storage.run_folder import examples_folder

    has_examples = result.trained and result.origin.built_for is None
    weights = "" if result.trained else " (untrained: the weights are random)"
    return [
        field("Written", result.path + weights),
        *[field("Examples", examples_folder(Path(result.path)))] * has_examples,
        field(
            "Parity", f"differs from torch by {result.parity_error:.1e} of the logits' variation"
        ),
        *exported_accuracy(result),
        *measurement(result),
        *frames(result),
    ]


def labels(result: Labels) -> list[str]:
    tested = f", of which {result.test_images:,} are for testing" * bool(result.test_images)
    counts = ", ".join(f"{n:,} {name}" for name, n in [*result.counts.items()][:_CHECKED_CLASSES])
    return [
        *[field("Teacher", result.teacher)] * bool(result.teacher),
        field("Images", f"{result.images:,}{tested}"),
        *[field("Labels", counts)] * bool(counts),
        *[field("Left out", f"{result.left_out:,} images")] * bool(result.left_out),
        field("Written", result.path),
        *result.notices,
    ]


def named_data(data: str | Data | None) -> list[str]:
    if data is None or isinstance(data, str):
        return ["--data", data] if data else []
    return [*named_data(data.source), *data.reading.flags]


def data_check(result: DataCheck) -> list[str]:
    by_size = sorted(result.counts.items(), key=lambda item: item[1][0])
    many = len(by_size) > _CHECKED_CLASSES
    listed = by_size[:10] if many else result.counts.items()
    rows = [[name, *counts, *result.box_sizes.get(name, ())] for name, counts in listed]
    head = ["Smallest classes" if many else "Class", "Train", "Test"]
    head += ["Under 32 px", "Under 96 px", "Larger"] if result.boxes else []
    held = " (held out from the rest)" if result.test_held_out else ""
    sizes = ", ".join(f"{size} ({count})" for size, count in result.sizes.items())
    lines = [
        *result.layout,
        *columns([head, *rows]),
        *[field("Boxes", f"{result.boxes}, and {len(result.bad_labels)} bad ones")]
        * bool(result.boxes),
        *(field("", problem) for problem in result.bad_labels[:_LISTED_FILES]),
        *[field("", "--json lists them all.")] * (len(result.bad_labels) > _LISTED_FILES),
        field("Classes", f"{result.classes}; the largest is {result.largest_class_percent:.1f}%"),
        field("Images", f"{result.train_images} train, {result.test_images} test{held}"),
        field("Sizes", f"{result.distinct_sizes} different; the commonest: {sizes or 'none'}"),
        field("Grey", result.grey_images),
        field("Unreadable", len(result.unreadable)),
        *(field("", problem) for problem in result.unreadable[:_LISTED_FILES]),
        field(
            "Similar",
            f"{result.similar_images} test images have a near duplicate or their group in training",
        ),
        field("Copies", f"{result.duplicate_groups} pictures are there more than once"),
    ]
    for copies in result.duplicates[:_LISTED_FILES]:
        kind = "the same file" if copies.exact else "resized or saved again"
        harm = ", in both splits" * copies.across_splits
        harm += ", under several labels" * (len(copies.labels) > 1)
        lines.append(field("", f"{' = '.join(copies.images)} ({kind}{harm})"))
    return lines


def unless_met(*results: Measurement) -> str | None:
    """Why `--check` fails, if it does."""
    for result in results:
        if result.budget is None:
            return "--check needs a budget. Give --target-ms."
        if result.budget != "met":
            return f"The budget is {result.budget}."
    return None
