"""Which of some images a trained model is scored on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.storage.run_folder import RunFolder
from densenas.data.earlier import as_trained
from densenas.data.readers.reader import some
from densenas.data.released_splits import split_as
from densenas.data.sets.dataset import Data, DataRecord
from densenas.data.sets.images import Images
from densenas.data.sets.leakage import Seen, left_out_notice
from densenas.train.engine.plans import data_for, data_records
from densenas.train.tasks.results import Scores
from densenas.train.teachers.predictor import Predictor, check_task


def seen_by(model: Model | Predictor | None, *at_hand: Images) -> Seen:
    """A model that only has digests is known better by those of its images that are at hand."""
    if model is None:
        return Seen()
    seen = Seen.stored(model.trained_on, model.training_set)
    for images in at_hand if model.trained_on and not len(seen.likenesses) else ():
        if (trained := images.among(model.trained_on)).any():
            seen |= Seen.of(images.where(trained))
    return seen


def foreign_warning(sources: Sequence[str]) -> str | None:
    if not sources:
        return None
    return (
        f"The training images of {some(sources)} are unknown. If any of these test images are "
        "among them, the accuracy is too high."
    )


def warn_of_seen(scores: Scores) -> None:
    if left_out := scores.left_out_images:
        log.warning(
            "%s", left_out_notice(left_out, left_out + scores.images + scores.unreadable_images)
        )


@dataclass(frozen=True)
class ScoredImages:
    """`data` has the model's class numbers, and after them the classes that the model lacks.

    `test` holds none that the model knows from its training, and `left_out` counts those. `own`
    says that it is the data of the model's run.
    """

    data: Data
    test: Images
    left_out: int
    own: bool
    description: str
    # Why no accuracy can be given.
    problem: str | None = None

    @classmethod
    def of(cls, model: Model | Predictor, home: RunFolder | None, given: Data) -> "ScoredImages":
        check_task("The model", model, given)
        if not {*given.spelt_as(model.class_names).class_names} & {*model.class_names}:
            raise DensenasError(
                f"The model was not trained on the classes {list(given.class_names[:5])}; it knows "
                f"{list(model.class_names[:5])}{' and more' * (len(model.class_names) > 5)}. "
                "Check --data and --class-depth."
            )
        records = data_records(home)
        data = split_as(given, records)
        for split in (data, data.with_test_unseen(model.trained_on)):
            prints = split.train.fingerprint, split.test.fingerprint
            for record in records:
                if prints == (record.train_fingerprint, record.test_fingerprint):
                    own = not record.changes(split.record())
                    data = split.with_classes_of(model.class_names)
                    if record.earlier:
                        data, earlier = _with_those_left(data, record)
                        own = own and bool(earlier and not record.earlier.changes(earlier))
                    # The first release's models do not record their images.
                    seen = seen_by(model, data.train) if model.trained_on else Seen.of(data.train)
                    return cls._new_to(seen, data, data.test, own, "the run's {:,} test images")
        data = data.with_classes_of(model.class_names)
        if model.trained_on is None and not model.foreign_sources and data.unsplit:
            log.warning(
                "This model does not record its training images, so some of these may be among "
                "them. Score it on a separate test folder, or train it again."
            )
        seen = seen_by(model, data.unsplit or data.train) | _of_its_run(model, home, records)
        if data.unsplit:
            return cls._new_to(seen, data, data.unsplit, False, "{:,} images")
        return cls._new_to(seen, data, data.test, False, "{:,} images of the test split")

    @classmethod
    def _new_to(
        cls, seen: Seen, data: Data, images: Images, own: bool, what: str
    ) -> "ScoredImages":
        try:
            test = seen.new_among(images)
        except DensenasError as error:
            return cls(data, images.take(np.arange(0)), len(images), own, "", str(error))
        return cls(data, test, len(images) - len(test), own, f"Scoring {what.format(len(test))}.")

    def for_other(self, model: Predictor) -> "ScoredImages":
        """With that model's class numbers, and without what it was trained on."""
        if self.problem:
            return self
        data = self.data.with_classes_of(model.class_names)
        test = data.test.where(np.isin(data.test.indices, self.test.indices))
        return self._new_to(seen_by(model, data.train), data, test, self.own, "{:,} test images")

    def fingerprint(self, images: Images) -> str:
        """Of what these images hold, and of their classes."""
        names = "\0".join(self.data.class_names).encode(errors="surrogateescape")
        content = names + images.label_bytes + images.digests.tobytes()
        return hashlib.sha256(content).hexdigest()[:16]


def _with_those_left(data: Data, record: DataRecord) -> tuple[Data, DataRecord | None]:
    """If the earlier images have gone, new ones that show every class can still be scored."""
    try:
        return as_trained(data, record)
    except DensenasError as error:
        if len(data.lacking_classes):
            raise
        log.warning("Only the new images are scored, and not the earlier run's. %s", error)
        return data, None


def _of_its_run(
    model: Model | Predictor, home: RunFolder | None, records: list[DataRecord]
) -> Seen:
    """An earlier release's model has only digests, but its run may still find the images."""
    if model.training_set or not (model.trained_on and records and records[0].source):
        return Seen()
    try:
        data = data_for(home, None)
    except DensenasError:
        return Seen()
    return seen_by(model, data.unsplit or data.train)
