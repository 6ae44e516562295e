"""Which of some images a trained model is scored on."""

import hashlib
from dataclasses import dataclass

import numpy as np

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.storage.run_folder import RunFolder
from densenas.search.data.dataset import Data
from densenas.search.data.images import Images
from densenas.search.engine.stages import data_records
from densenas.search.training.classifiers import Classifier


@dataclass(frozen=True)
class ScoredImages:
    """`data` has the model's class numbers, and after them the classes that the model lacks.

    `own` says that it is the data of the model's run. `trained` are its images that were, or may
    have been, trained on.
    """

    data: Data
    test: Images
    trained: Images
    own: bool
    description: str

    @classmethod
    def of(cls, model: Model | Classifier, home: RunFolder | None, given: Data) -> "ScoredImages":
        if not {*given.class_names} & {*model.class_names}:
            raise DensenasError(
                f"The model was not trained on the classes {list(given.class_names[:5])}; it knows "
                f"{list(model.class_names[:5])}{' and more' * (len(model.class_names) > 5)}. "
                "Check --data and --class-depth."
            )
        records = data_records(home)
        data = given.split_as(records)
        for split in (data, data.with_test_unseen(model.trained_on)):
            prints = split.train.fingerprint, split.test.fingerprint
            for record in records:
                if prints == (record.train_fingerprint, record.test_fingerprint):
                    own = not record.changes(split.record())
                    data = split.with_classes_of(model.class_names)
                    said = f"Scoring the run's {len(data.test):,} test images."
                    return cls(data, data.test, data.train, own, said)
        return cls._of_other(model, data.with_classes_of(model.class_names))

    @classmethod
    def _of_other(cls, model: Model | Classifier, data: Data) -> "ScoredImages":
        if (images := data.unsplit) is None:
            said = f"Scoring the {len(data.test):,} images of the test split."
            return cls(
                data, data.test, data.train.where(data.train.among(model.trained_on)), False, said
            )
        if model.trained_on is None and not model.foreign_sources:
            log.warning(
                "This model does not record its training images, so some of these may be among "
                "them. Score it on a separate test folder, or train it again."
            )
        seen = images.among(model.trained_on)
        said = f"Scoring all {len(images):,} images."
        if seen.all() or not seen.any():
            return cls(data, images, images.where(seen), False, said)
        said = (
            f"Scoring {np.sum(~seen):,} of the {len(images):,} images. The model was trained on "
            "the others."
        )
        return cls(data, images.where(~seen), images.where(seen), False, said)

    def fingerprint(self, images: Images) -> str:
        """Of what these images hold, and of their classes."""
        names = "\0".join(self.data.class_names).encode(errors="surrogateescape")
        content = names + images.labels.tobytes() + images.digests.tobytes()
        return hashlib.sha256(content).hexdigest()[:16]
