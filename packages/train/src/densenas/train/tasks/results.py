"""What the scores of all tasks have in common, and the results of their trainings."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from densenas.core.sources.model_header import OperatingPoint
from densenas.core.spaces.architecture import Size
from densenas.core.storage.records import Document, Record, added

_DRIFT_PERCENT, _DRIFT_IMAGES = 10, 5


@dataclass(frozen=True)
class Score:
    """A main figure, under the name of its task's metric. It is false if there is none."""

    top1: float | None = None
    map50: float | None = None

    def __bool__(self) -> bool:
        return self != Score()

    @property
    def percent(self) -> float:
        return self.top1 or self.map50 or 0.0

    @property
    def metric(self) -> str:
        """What a person reads for it."""
        return "top-1" if self.map50 is None else "mAP50"


class Answer(Record):
    """For one image. `unknown` says that it is unlike the training images, if the model can tell.

    `passes` is set if the model has a good class. An unreadable image has `error`.
    """

    image: str
    unknown: bool | None = None
    passes: bool | None = None
    error: str | None = None

    @property
    def verdicts(self) -> list[str]:
        decided = [] if self.passes is None else ["pass" if self.passes else "reject"]
        return ["unknown"] * bool(self.unknown) + decided


class Rates(Record):
    """If parts are rejected from that defect score on, and when they are unknown. Percentages.

    The intervals are at 95%. Without defects or without good parts, that half is None. For a
    detector, each box is a defect that may be missed, and `passed` is of the defective parts.
    """

    reject_from: float
    missed_percent: float | None
    missed_interval: tuple[float, float] | None
    false_alarm_percent: float | None
    false_alarm_interval: tuple[float, float] | None
    passed_percent: float | None = added(None)
    passed_interval: tuple[float, float] | None = added(None)


class Inspection(Record):
    """On so many `defects` and `good_images`: the rates of the `shipped` threshold, and others.

    If the defects are boxes, they lie in so many `defective_images`.
    """

    operating_point: OperatingPoint
    defects: int
    good_images: int
    shipped: Rates
    curve: tuple[Rates, ...]
    defective_images: int | None = added(None)

    @property
    def verdict(self) -> str | None:
        """On the share of misses that was asked for, in the words of a budget's verdict."""
        point, missed = self.operating_point, self.shipped.missed_percent
        if not point.max_missed_percent:
            return None
        if point.out_of_reach or (missed or 0) > point.max_missed_percent:
            return "not met"
        return "met" if point.is_promised else "not confirmed"


class SetScore(Record):
    """The main figure on the `new` or the `earlier` test images, and what it was `before`."""

    name: str
    images: int
    percent: float
    before_percent: float | None


class GroupScore(Record):
    """`percent` is the main figure, if the group has anything to score."""

    name: str
    images: int
    percent: float | None
    unknown: int | None
    missed: int | None
    false_alarms: int | None


class Scores(Record):
    """Percentages, of so many `images` in so many `groups`.

    `left_out_images` counts the images that were not scored, since the model was trained on a copy,
    a near duplicate or their group. A split from an earlier release may leave none but those, and
    `leaked_images` counts the ones that were scored.
    `unknown_classes` counts the examples of each class that the model lacks. They are all wrong.

    `unknown_percent` of the images are unlike the training images. They count in the accuracy as
    any other. `by_group` has the groups that the user named, the worst first. If they are
    `scored_against` a teacher's labels, the figures are only agreement with that.
    """

    METRIC: ClassVar[str]
    # A sentence with places for the main figure and the number of images.
    HEADLINE: ClassVar[str]
    # The fields by which networks are compared, and their headings.
    COMPARED: ClassVar[dict[str, str]]

    images: int
    unreadable_images: int
    recall: dict[str, float | None]
    groups: int | None = added(None)
    leaked_images: int = added(0)
    unknown_classes: dict[str, int] = added({})
    left_out_images: int | None = added(None)
    unknown_percent: float | None = None
    missed_percent: float | None = None
    false_alarm_percent: float | None = None
    inspection: Inspection | None = added(None)
    by_group: tuple[GroupScore, ...] = added(())
    scored_against: Literal["labels", "teacher"] = "labels"

    @property
    def measure(self) -> str:
        """What a person should take the figures for."""
        return "Accuracy" if self.scored_against == "labels" else "Agreement"

    @property
    def agreement_notice(self) -> str | None:
        if self.scored_against == "labels":
            return None
        return (
            "These figures are agreement with the teacher, and no accuracy: where the teacher is "
            "wrong, so are the labels. For an accuracy, label about 50 other frames by hand, and "
            "give them to `search eval RUN --data`."
        )

    @property
    @abstractmethod
    def score(self) -> Score: ...

    @property
    def percent(self) -> float:
        return self.score.percent

    @property
    @abstractmethod
    def interval(self) -> tuple[float, float]:
        """Of the main figure, at 95%."""

    @property
    @abstractmethod
    def second_figure(self) -> str: ...

    @abstractmethod
    def near_chance(self, balanced: bool) -> str | None:
        """The figures that show that the network has learnt next to nothing, if it has."""

    @property
    def drift_notice(self) -> str | None:
        unknown = self.unknown_percent or 0
        if unknown <= _DRIFT_PERCENT or unknown * self.images / 100 < _DRIFT_IMAGES:
            return None
        return (
            f"{unknown:.0f}% of the test images are unlike the training images, where about 2% is "
            "usual. The camera, the light or the parts may have changed. Look at those images, and "
            "if they are sound, train on some with `search train --init`."
        )

    def doubts(self) -> Iterator[str]:
        """Those that only this task has."""
        yield from ()

    def without_unknown(self) -> str:
        """A sentence on how the model does on the classes that it has."""
        return ""


class Beside(NamedTuple):
    """The main figure of the teacher, of the model that was fine-tuned, and for each slip."""

    teacher: float | None
    init: float | None
    with_slips: dict[str, float]


class Trained(Scores, Document):
    """The scores on the test images, which are looked at once, after the last step.

    `knows_blank_frames` says that a flat or noisy frame is not unknown.
    After a fine-tuning with the earlier run's images, `by_set` scores those and the new ones apart.
    """

    model: str
    history: tuple[dict[str, float], ...]
    parent: str | None = None
    input_size: Size | None = None
    validation_images: int = 0
    validation_groups: int | None = added(None)
    # Each class's examples in the training and the test images.
    counts: dict[str, tuple[int, int]] | None = None
    data_warnings: tuple[str, ...] = ()
    teacher_input_size: Size | None = added(None)
    knows_blank_frames: bool = added(False)
    by_set: tuple[SetScore, ...] = added(())

    @property
    @abstractmethod
    def beside(self) -> Beside: ...
