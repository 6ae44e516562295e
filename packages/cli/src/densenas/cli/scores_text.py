"""Each task's scores as lines of text."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from densenas.cli.text import columns, field

if TYPE_CHECKING:
    from densenas.search import BoxScores, Evaluation
    from densenas.train.tasks.results import Inspection, Scores

_LISTED_CLASSES, _LISTED_GROUPS = 20, 5


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"


def _top1(result: Evaluation) -> str:
    top5 = f", top-5 {result.top5:.2f}%" if len(result.recall) > 5 else ""
    return f"top-1 {result.top1:.2f}%{top5}, balanced {result.balanced_top1:.2f}%"


def _confusion(result: Evaluation) -> list[str]:
    """Recall and the confusion matrix, or for many classes the worst recalls."""
    recall = {name: _percent(value) for name, value in result.recall.items()}
    for name, (low, high) in result.recall_intervals.items():
        recall[name] += f" ({low:.0f}% to {high:.0f}%)"
    if result.confusion is None or len(recall) > _LISTED_CLASSES:
        worst = sorted((v, name) for name, v in result.recall.items() if v is not None)[:5]
        return [field("Worst", ", ".join(f"{name} {recall[name]}" for _, name in worst))]
    head = ["", "True class", "Recall (95% interval)", "Taken for:", *range(len(recall))]
    rows = [
        [number, name, recall[name], "", *result.confusion[number]]
        for number, name in enumerate(recall)
    ]
    return columns([head, *rows])


def _map(result: BoxScores) -> str:
    return f"mAP50 {result.map50:.2f}%, mAP {result.map:.2f}%"


def _box_classes(result: BoxScores) -> list[str]:
    """For many classes, the worst."""
    names = [*result.boxes]
    if len(names) > _LISTED_CLASSES:
        names = sorted(filter(result.boxes.get, names), key=lambda name: result.ap50[name] or 0)
    figures = result.ap50, result.precision, result.recall
    rows = [[n, result.boxes[n], *(_percent(each[n]) for each in figures)] for n in names]
    return [
        *columns([["Class", "Boxes", "AP50", "Precision", "Recall"], *rows[:_LISTED_CLASSES]]),
        f"Precision and recall are of the boxes that score at least {result.threshold:g}.",
    ]


# By the key of the main figure: the headline, and the lines on each class.
_WRITERS: dict[str, tuple[Callable[[Any], str], Callable[[Any], list[str]]]] = {
    "top1": (_top1, _confusion),
    "map50": (_map, _box_classes),
}


def accuracy(result: Scores) -> list[str]:
    metric = result.score.metric
    left_out = f" ({result.unreadable_images} unreadable)" if result.unreadable_images else ""
    scores = f"{_WRITERS[result.METRIC][0](result)} on {result.images} test images{left_out}"
    grouped = result.groups and result.groups < result.images
    counted = f" It allows for the {result.groups:,} groups that they form." if grouped else ""
    said = "The 95% interval of {} is {:.1f}% to {:.1f}%.".format(metric, *result.interval)
    lines = [field(result.measure, scores), field("", said + counted)]
    if (beside := getattr(result, "beside", None)) and (before := beside.init) is not None:
        said = f"{metric} {before:.2f}% on the same images, before this fine-tuning"
        lines.append(field("Before", said))
    for one in getattr(result, "by_set", ()):
        was = "" if one.before_percent is None else f", from {one.before_percent:.2f}% before"
        said = f"{metric} {one.percent:.2f}% on the {one.images:,} {one.name} images{was}"
        lines.append(field(one.name.capitalize(), said))
    if result.unknown_percent is not None:
        said = f"{result.unknown_percent:.1f}% of them are unlike the training images"
        lines.append(field("Unknown", said))
    return lines + (_inspection(result.inspection) if result.inspection else [])


def _inspection(found: Inspection) -> list[str]:
    rates, point = found.shipped, found.operating_point
    shown = rates.model_dump()
    rows = (
        ("Missed", "missed", f"{found.defects:,} defects"),
        ("Passed", "passed", f"{found.defective_images or 0:,} defective parts"),
        ("Alarms", "false_alarm", f"{found.good_images:,} good parts"),
    )
    lines = [
        field(
            name, "{:.1f}% of {} ({:.0f}% to {:.0f}%)".format(shown[f"{key}_percent"], among, *span)
        )
        for name, key, among in rows
        if (span := shown.get(f"{key}_interval"))
    ]
    rule = f"A part is rejected if it is unknown, or from a defect score of {point.reject_from:g}."
    if found.verdict:
        rule += f" The limit of {point.max_missed_percent:g}% missed is {found.verdict}."
    return [*lines, field("", rule)]


def _worst_groups(result: Scores) -> list[str]:
    worst = [one for one in result.by_group if one.percent is not None and one.percent < 100]
    said = ", ".join(f"{one.name} {one.percent:.0f}%" for one in worst[:_LISTED_GROUPS])
    return [field("Groups", f"The worst: {said}")] * bool(said)


def evaluation(result: Scores) -> list[str]:
    return [*accuracy(result), *_worst_groups(result), *_WRITERS[result.METRIC][1](result)]
