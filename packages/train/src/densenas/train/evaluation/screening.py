"""Scores with all that a production line asks: unknown images, misses, false alarms, groups."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from densenas.core.networks.novelty import is_flat
from densenas.core.sources.model_header import OperatingPoint
from densenas.core.spaces.encoding import Array
from densenas.data.files.stores import Indices
from densenas.data.grouping.splits import Mask
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.train.engine.distributed import RankLoader
from densenas.train.tasks import Task
from densenas.train.tasks.intervals import interval_percent
from densenas.train.tasks.results import GroupScore, Inspection, Rates, Scores

# It gives a network's outputs, or those and each image's novelty.
Screens = Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
_CURVE_POINTS, _MOST_GROUPS = 41, 1000
# A box that is not found at all has a score of 0, and is missed at any threshold.
_LEAST_EDGE = 1e-300


def shows_defect(images: Images, class_names: tuple[str, ...], good: str | None) -> Mask:
    bad = np.array([number for number, name in enumerate(class_names) if name != good], np.int64)
    return np.isin(images.indices, images.showing(bad).indices)


class Defects(NamedTuple):
    """Each defect's score and group. The rest has a value for each image."""

    scores: Array
    groups: Indices
    of_images: Array
    defective: Mask
    image_groups: Indices


@dataclass(frozen=True)
class Screening:
    """The task's `predictions`, and for each of their images what a model has to say.

    The defect score of an unknown image is infinite.
    """

    predictions: Any
    images: Images
    unknown: Mask | None
    defect_scores: Array | None
    point: OperatingPoint | None

    @property
    def passes(self) -> Mask | None:
        if self.point is None or self.defect_scores is None:
            return None
        return self.defect_scores < self.point.reject_from

    def defects(self, task: Task, class_names: tuple[str, ...], loader: RankLoader) -> Defects:
        assert self.point and self.defect_scores is not None
        good, groups = self.point.good, loader.images.groups[self.predictions.positions]
        defective = shows_defect(self.images, class_names, good)
        number = class_names.index(good) if good in class_names else -1
        scores, rows = task.each_defect(self.predictions, self.defect_scores, defective, number)
        return Defects(scores, groups[rows], self.defect_scores, defective, groups)

    def with_verdicts(
        self, sheet: Iterator[Iterable[str | float]]
    ) -> Iterator[Iterable[str | float]]:
        """Each row of the task's sheet begins with its image."""
        both = {"unknown": self.unknown, "passes": self.passes}
        columns = {name: values for name, values in both.items() if values is not None}
        places = {self.images.store.title(index): n for n, index in enumerate(self.images.indices)}
        yield *next(sheet), *columns
        for image, *rest in sheet:
            yield image, *rest, *(int(each[places[str(image)]]) for each in columns.values())


def screen(task: Task, network: Screens, loader: RankLoader, model: Any) -> Screening:
    """`model` is a `Model` or a `Predictor`. Each image goes through its network once."""
    novelties, defects = [], []

    def noted(images: Tensor) -> Tensor:
        if isinstance(outputs := network(images), tuple):
            outputs, novelty = outputs
            flat = is_flat(images, model.preprocessing).to(novelty.device)
            novelties.append(novelty.flatten().masked_fill(flat, torch.inf))
        if model.operating_point:
            defects.append(task.defect_scores(outputs, model))
        return outputs

    def everyones(parts: list[Tensor]) -> Array | None:
        own = [(loader.positions, torch.cat(parts).cpu().numpy())] if parts else []
        if not (pairs := [pair for each in loader.ranks.gather(own) for pair in each]):
            return None
        positions, values = map(np.concatenate, zip(*pairs, strict=True))
        found: Array = values[positions.argsort()][predictions.positions].astype(float)
        return found

    predictions = task.predict(noted, loader, model)
    novelty, scores = everyones(novelties), everyones(defects)
    unknown = None if novelty is None else ~(novelty <= 1)  # So is one that gives no number.
    if scores is not None and unknown is not None:
        scores[unknown] = np.inf
    images = loader.images.take(predictions.positions)
    return Screening(predictions, images, unknown, scores, model.operating_point)


def rates_at(reject_from: float, defects: Defects, counts_boxes: bool) -> Rates:
    passes, groups, bad = defects.of_images < reject_from, defects.image_groups, defects.defective
    cases = {
        "missed": (defects.scores < reject_from, defects.groups),
        "false_alarm": (~passes[~bad], groups[~bad]),
        **({"passed": (passes[bad], groups[bad])} if counts_boxes else {}),
    }
    found: dict[str, Any] = {}
    for name, (wrong, own) in cases.items():
        found[f"{name}_percent"] = 100 * wrong.mean() if len(wrong) else None
        found[f"{name}_interval"] = interval_percent(wrong, own) if len(wrong) else None
    return Rates(reject_from=reject_from, **found)


def _inspection(point: OperatingPoint, defects: Defects, counts_boxes: bool) -> Inspection:
    """At each defect's own score, the false alarms are fewest for that number of misses."""
    edges = np.unique(defects.scores.clip(_LEAST_EDGE, 1))
    picks = np.linspace(0, len(edges) - 1, min(len(edges), _CURVE_POINTS)).round().astype(int)
    return Inspection(
        operating_point=point,
        defects=len(defects.scores),
        defective_images=defects.defective.sum() if counts_boxes else None,
        good_images=(~defects.defective).sum(),
        shipped=rates_at(point.reject_from, defects, counts_boxes),
        curve=tuple(rates_at(edge, defects, counts_boxes) for edge in edges[picks]),
    )


def _by_group(task: Task, found: Screening, data: Data, defective: Mask) -> list[GroupScore]:
    images, passes, rows_of = found.images, found.passes, dict[bytes, list[int]]()
    for row, group in enumerate(
        [] if images.named_groups is None else images.named_groups.tolist()
    ):
        rows_of.setdefault(group, []).append(row)
    named = {
        data.group_names[g]: np.array(rows) for g, rows in rows_of.items() if g in data.group_names
    }
    percents = task.percent_of_each(found.predictions, [*named.values()], len(data.class_names))
    scores = [
        GroupScore(
            name=name,
            images=len(rows),
            percent=None if np.isnan(percent) else percent,
            unknown=None if found.unknown is None else found.unknown[rows].sum(),
            missed=None if passes is None else (passes & defective)[rows].sum(),
            false_alarms=None if passes is None else (~passes & ~defective)[rows].sum(),
        )
        for (name, rows), percent in zip(named.items(), percents, strict=True)
    ]
    scores.sort(key=lambda one: (one.percent is None, one.percent, -one.images, one.name))
    return scores[:_MOST_GROUPS]


def scores_of(task: Task, found: Screening, loader: RankLoader, data: Data) -> Scores:
    scores, point = task.score(found.predictions, loader, data.class_names), found.point
    defective = shows_defect(found.images, data.class_names, point.good if point else None)
    if found.unknown is not None:
        scores = scores.replace(unknown_percent=100 * found.unknown.mean())
    if point and found.defect_scores is not None:
        defects = found.defects(task, data.class_names, loader)
        inspection = _inspection(point, defects, task.COUNTS_BOXES)
        shipped = inspection.shipped.model_dump(include={"missed_percent", "false_alarm_percent"})
        scores = scores.replace(inspection=inspection, **shipped)
    by_group = _by_group(task, found, data, defective)
    return scores.replace(by_group=by_group, scored_against=data.scored_against)
