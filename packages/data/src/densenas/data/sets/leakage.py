"""What a model has been trained on, and which other images it therefore cannot be scored on."""

import base64
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import TrainingSet
from densenas.data.files.stores import DIGEST, Digests, digest
from densenas.data.grouping.near_duplicates import within_reach
from densenas.data.grouping.splits import Mask
from densenas.data.grouping.survey import ROW
from densenas.data.sets.images import Images

LIKENESS = np.dtype([("texture", ROW["texture"]), ("reach", "<f4")])
# A safetensors header holds 100 MB.
_MOST_DIGESTS, _MOST_LIKENESSES = 10_000_000, 100_000
_FEWEST_SCORED = 20


def lone_group(title: str) -> bytes:
    """The group of an image that the user gave none."""
    return digest(f"\0{title}".encode(errors="surrogateescape"))


def lone_groups(images: Images) -> Digests:
    return np.array([lone_group(images.store.own_title(n)) for n in images.indices], DIGEST)


@dataclass(frozen=True)
class Seen:
    """Some images: their contents, the groups that the user named, and what they look like."""

    digests: Digests = field(default_factory=lambda: np.zeros(0, DIGEST))
    groups: Digests = field(default_factory=lambda: np.zeros(0, DIGEST))
    likenesses: NDArray[Any] = field(default_factory=lambda: np.zeros(0, LIKENESS))

    @classmethod
    def of(cls, images: Images) -> "Seen":
        likenesses = np.zeros(len(images) if images.store.encoded else 0, LIKENESS)
        if len(likenesses):
            likenesses["texture"], likenesses["reach"] = images.survey["texture"], images.reach
        if images.named_groups is None:
            return cls(images.digests, likenesses=likenesses)
        # Next month's images may well have the same file names.
        groups = np.setdiff1d(images.named_groups, lone_groups(images))
        return cls(images.digests, groups, likenesses)

    @classmethod
    def stored(cls, trained_on: bytes | None, kept: TrainingSet | None) -> "Seen":
        kept = kept or TrainingSet()
        return cls(
            np.frombuffer(trained_on or b"", DIGEST),
            np.frombuffer(base64.b64decode(kept.groups), DIGEST),
            np.frombuffer(base64.b64decode(kept.likenesses), LIKENESS),
        )

    def __or__(self, other: "Seen") -> "Seen":
        likenesses = np.concatenate([self.likenesses, other.likenesses])
        as_bytes = np.dtype(f"V{LIKENESS.itemsize}")
        return Seen(
            np.union1d(self.digests, other.digests).astype(DIGEST),
            np.union1d(self.groups, other.groups).astype(DIGEST),
            np.unique(likenesses.view(as_bytes)).view(LIKENESS),
        )

    @property
    def trained_on(self) -> bytes | None:
        return np.unique(self.digests).tobytes() if len(self.digests) <= _MOST_DIGESTS else None

    def training_set(
        self, group_column: str | None, group_pattern: str | None
    ) -> TrainingSet | None:
        fits = len(self.likenesses) <= _MOST_LIKENESSES
        found = TrainingSet(
            groups=base64.b64encode(self.groups.tobytes()).decode(),
            likenesses=base64.b64encode(self.likenesses.tobytes()).decode() if fits else "",
            group_column=group_column,
            group_pattern=group_pattern,
        )
        return None if found == TrainingSet() else found

    def knows(self, images: Images) -> Mask:
        """Whether each image, a near duplicate or another image of its group is among these."""
        sure = np.isin(images.digests, self.digests)
        if images.named_groups is not None:
            sure |= np.isin(images.named_groups, self.groups)
        alike = np.zeros(len(images), bool)
        if images.store.encoded and len(self.likenesses):
            known = self.likenesses
            alike = within_reach(images.survey["texture"], known["texture"], known["reach"])
        if not (sure.any() or alike.any()):
            return sure
        groups = images.groups
        mostly_alike = 2 * np.bincount(groups, alike)[groups] > np.bincount(groups)[groups]
        found: Mask = images.in_group_of(sure) | alike | mostly_alike
        return found

    def new_among(self, images: Images, trained: str = "the model was trained on") -> Images:
        """The images that an accuracy may count."""
        new = images.where(~self.knows(images))
        if len(new) >= min(_FEWEST_SCORED, len(images) / 2):
            return new
        named = images.named_groups is not None and np.isin(images.named_groups, self.groups).any()
        raise DensenasError(
            f"{len(images) - len(new):,} of the {len(images):,} images to score are copies, near "
            f"duplicates or other shots of parts that {trained}. Too few are left to tell an "
            "accuracy. Score images of other parts."
            + " If new parts have the names of earlier ones, give them other names."
            * bool(named)
        )


GROUP_FLAGS = (
    "Say which images show one part with --group-column NAME or --group-pattern REGEX, and each "
    "part stays on one side of the split."
)
# On inspection images, a tenth of the shots of one part are too unlike to be matched.
_MOSTLY_NEAR_DUPLICATES = 0.75


def left_out_notice(left_out: int, images: int) -> str:
    return (
        f"{left_out:,} of the {images:,} test images are left out of the accuracy, since a copy, a "
        "near duplicate or another image of their group is among the training images."
    )


def near_duplicates_warning(images: int, groups: int) -> str | None:
    """For test images that were held out here, in `groups` groups that nobody named."""
    if groups >= _MOSTLY_NEAR_DUPLICATES * images:
        return None
    return (
        "Many images have near duplicates, as shots of one part do. Those that were found are kept "
        "on one side of the split, but others may have been missed. The accuracy is then too "
        f"high, and will not hold on new parts. {GROUP_FLAGS}"
    )
