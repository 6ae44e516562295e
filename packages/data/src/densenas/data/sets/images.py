"""Labelled images, wherever they are kept."""

import base64
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import DEFAULT_SIDES_PX
from densenas.core.spaces.sizes import side_of
from densenas.data.files.depth import PixelRange
from densenas.data.files.image_files import UnreadableImageError
from densenas.data.files.stores import DIGEST, Digests, Indices, Store, digest
from densenas.data.grouping.copies import copy_groups, exact_groups, merged
from densenas.data.grouping.near_duplicates import (
    Distances,
    merged_by_near_duplicates,
    near_duplicate_groups,
    reaches,
)
from densenas.data.grouping.splits import Draws, Mask, draws_of, enough_to_test, lowest
from densenas.data.grouping.survey import Survey, survey

_PROBED_IMAGES, _KEPT_PIXELS = 64, 2**27
# Parents were trained at the first side, and gain from it even where images must be enlarged.
PRETRAINED_PX, _FINE_PX = 224, 448
_CACHED = {"digests", "survey", "copies", "groups", "reach"}
_VALIDATION = b"validation"


@dataclass(frozen=True)
class Images:
    """Some of a store's images, and their labels.

    `named_groups` holds a digest of each image's group, if the user named the groups. `originals`
    holds one of the photo that each was made from, if some are augmented versions of one.
    """

    # What a run stores to say that it was split by these rules.
    RULES: ClassVar[dict[str, Any]] = {"by_groups": True, "grouping": 2}
    # What is labelled, and how, for messages.
    EXAMPLES: ClassVar[str] = "images"
    LABELS: ClassVar[str] = "one class each"
    FEWEST_CLASSES: ClassVar[int] = 2
    # The space to search from scratch, unless the images are thumbnails.
    PRESET: ClassVar[str] = "mobile"

    store: Store
    indices: Indices
    labels: Indices
    named_groups: Digests | None = None
    originals: Digests | None = None

    @classmethod
    def of(cls, store: Store, labels: Sequence[int] | NDArray[np.integer]) -> "Images":
        return cls(store, np.arange(len(labels)), np.asarray(labels, np.int64))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, positions: Indices) -> "Images":
        each = {key: vars(self)[key] for key in ("indices", "labels", "named_groups", "originals")}
        part = replace(self, **{k: v[positions] for k, v in each.items() if v is not None})
        vars(part).update({key: vars(self)[key][positions] for key in vars(self).keys() & _CACHED})
        return part

    def where(self, mask: Mask) -> "Images":
        return self.take(np.flatnonzero(mask))

    def sample(self, count: int) -> "Images":
        """At most that many, and the same ones each time."""
        return self.take(np.random.default_rng(0).permutation(len(self))[:count])

    def balanced_sample(self, count: int) -> "Images":
        """Of each class, as many as it has or the others get."""
        order = np.random.default_rng(0).permutation(len(self))
        order = order[np.argsort(self.labels[order], kind="stable")]
        labels = self.labels[order]
        place_in_class = np.arange(len(order)) - np.searchsorted(labels, labels)
        return self.take(order[np.sort(np.argsort(place_in_class, kind="stable")[:count])])

    def renumbered(self, numbers: Indices) -> "Images":
        """With `numbers[label]` for each label."""
        other = replace(self, labels=numbers[self.labels])
        vars(other).update({key: vars(self)[key] for key in vars(self).keys() & _CACHED})
        return other

    def check_learnable(self) -> None:
        if len(np.unique(self.labels)) < self.FEWEST_CLASSES:
            raise DensenasError("The training images must be of at least two classes. Add some.")

    def class_counts(self, classes: int) -> Indices:
        """How many examples each class has."""
        return np.bincount(self.labels, minlength=classes)

    def label_of(self, position: int, class_names: Sequence[str]) -> str:
        return class_names[int(self.labels[position])]

    def census(self, class_names: Sequence[str]) -> dict[str, Any]:
        """The fields of a `DataCheck` that only this kind of label has."""
        return {}

    def showing(self, classes: Indices) -> "Images":
        return self.where(np.isin(self.labels, classes))

    def of_first_classes(self, count: int) -> "Images":
        return self.where(self.labels < count)

    def as_classified(self) -> "Images":
        """Pictures with one class each, which stand for these in a linear probe."""
        return self

    def beside(self, other: "Images", together: "Images") -> "Images":
        """`together` has these at its store's even numbers, and the `other` at its odd ones."""
        return together

    def fitted(self, space: AnySpace) -> AnySpace:
        """With the ending that these labels need."""
        if space.finds_boxes:
            raise DensenasError(
                f"{space.name} finds boxes, and these images have one class each. Give images with "
                "boxes, or another --space."
            )
        return space

    def crop_size(self, input_size: tuple[int, int]) -> tuple[int, int]:
        """How much of such an input most steps of a training see."""
        return input_size

    @property
    def least_side_px(self) -> float:
        """That of a square input in which what is labelled can still be seen."""
        return 0

    def needed_side_px(self, inspects: bool) -> float:
        """That of the square input beyond which more pixels gain little.

        Defects are fine, and grey images come from cameras that look for those.
        """
        is_fine = inspects or all(image.mode == "L" for image in self.probe())
        own_px = min(side_of(usual_size(self)), _FINE_PX) if is_fine else 0
        return max(PRETRAINED_PX, own_px)

    @property
    def usual_sides_px(self) -> Sequence[int]:
        """Those of a pretrained space's inputs, where no budget decides."""
        return DEFAULT_SIDES_PX

    @property
    def label_bytes(self) -> bytes:
        return self.labels.tobytes()

    def split_like(self, kind: type["Images"]) -> "Images":
        """The same images, under another release's rules."""
        other = kind(self.store, self.indices, self.labels, self.named_groups, self.originals)
        kept = vars(self).keys() & _CACHED - ({"groups"} if kind is not type(self) else set())
        vars(other).update({key: vars(self)[key] for key in kept})
        return other

    def parted(self, held: Mask) -> tuple["Images", "Images"]:
        """The rest, and those that are held out."""
        if not held.any():
            raise DensenasError(
                "There are too few different images to hold some out. Add images that are not "
                "copies, and that show other parts."
            )
        return self.where(~held), self.where(held)

    def marks_of_all_but(self, rest: "Images") -> str:
        """A bit for each image, which is set if it was held out from the `rest`."""
        bits = np.packbits(~np.isin(self.indices, rest.indices))
        return base64.b64encode(bits.tobytes()).decode()

    def marked(self, marks: str | None) -> Mask | None:
        """Those that were held out, unless the marks are missing or of another number of images."""
        bits = np.unpackbits(np.frombuffer(base64.b64decode(marks or ""), np.uint8)).astype(bool)
        return bits[: len(self)] if 0 <= len(bits) - len(self) < 8 else None

    def for_testing(self, fraction: float) -> Mask:
        """At least about `fraction`, with some groups of every class that has several."""
        return enough_to_test(self._draws(fraction, b""), self.labels, self.groups, fraction)

    def for_validation(self, fraction: float) -> Mask:
        """About `fraction`. A smaller one is part of a larger one."""
        return lowest(self._draws(fraction, _VALIDATION), self.labels, self.groups, fraction)

    def for_search(self, fraction: float, seed: int) -> Mask:
        """The validation images of a search. Earlier releases drew them by its seed."""
        return self.for_validation(fraction)

    def _draws(self, fraction: float, salt: bytes) -> Draws:
        units = self.copies if self.named_groups is None else exact_groups(self.named_groups)
        return draws_of(self._hashes(salt), units, self.groups, fraction)

    def _hashes(self, salt: bytes) -> Digests:
        """The name of an image's group decides, or else its own name or content."""
        names = [self.store.name(index) for index in self.indices]
        if self.named_groups is not None:
            keys = self.named_groups.tolist()
        elif None in names:
            keys = self.digests.tolist()
        else:
            keys = [str(name).encode(errors="surrogateescape") for name in names]
        return np.array([digest(salt + key) for key in keys], DIGEST)

    def among(self, digests: bytes | None) -> Mask:
        """Whether each image is one of these, which stand end to end as in `Model.trained_on`."""
        return np.isin(self.digests, np.frombuffer(digests or b"", DIGEST))

    def in_group_of(self, mask: Mask) -> Mask:
        return np.isin(self.groups, self.groups[mask])

    @cached_property
    def digests(self) -> Digests:
        """Of each image's content."""
        return self.store.digests(self.indices)

    @cached_property
    def survey(self) -> Survey:
        return survey(self.store, self.indices, self.digests)

    @cached_property
    def copies(self) -> Indices:
        """A number for each image, which its copies share."""
        return copies_in(self)

    @cached_property
    def reach(self) -> Distances:
        """How unlike each image another may be, and still be its near duplicate."""
        return reaches(self.survey, self.labels)

    @cached_property
    def groups(self) -> Indices:
        """A number for each image, shared with its versions, named group and near duplicates."""
        if self.originals is None:
            return self._groups_with(np.arange(len(self)))
        return merged(versions := exact_groups(self.originals), self._groups_with(versions))

    def _groups_with(self, versions: Indices) -> Indices:
        named = None if self.named_groups is None else exact_groups(self.named_groups)
        if not self.store.encoded:
            return self.copies if named is None else merged(self.copies, named)
        if named is None:
            return merged(
                self.copies, near_duplicate_groups(self.survey, self.reach, self.labels, versions)
            )
        return merged(
            exact_groups(self.digests), merged_by_near_duplicates(self.survey, self.reach, named)
        )

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    def keep_decoded(self) -> None:
        """If they fit in memory. Test images are scored in several ways, one after the other."""
        if self.store.encoded and self.survey["size"].prod(1, np.int64).sum() <= _KEPT_PIXELS:
            self.store.kept = dict.fromkeys(self.indices.tolist()) | (self.store.kept or {})

    def probe(
        self,
        count: int = _PROBED_IMAGES,
        at_least_px: int | None = None,
        pixel_range: PixelRange | None = None,
    ) -> Iterator[Image.Image]:
        """Up to `count` readable images, evenly spaced."""
        readable = 0
        for index in self.indices[:: -(-len(self) // count)]:
            try:
                yield self.store.open(index, at_least_px, pixel_range)
                readable += 1
            except UnreadableImageError as error:
                last = error
        if not readable:
            raise DensenasError(f"None of the images tried can be read. The last: {last}")

    @cached_property
    def fingerprint(self) -> str:
        total = hashlib.sha256(self.label_bytes)
        for index in self.indices:
            total.update(self.store.identity(index))
        return total.hexdigest()[:16]


def copies_in(*sets: Images) -> Indices:
    """A number for each image of these sets, which its copies share.

    Images in an array have one size, so only exact copies are looked for among those.
    """
    if all(images.store.encoded for images in sets):
        return copy_groups(np.concatenate([images.survey for images in sets]))
    return exact_groups(np.concatenate([images.digests for images in sets]))


def usual_size(images: Images) -> tuple[int, int]:
    """A height and a width with the median proportions, and the median number of pixels."""
    sizes = images.survey["size"] if images.store.encoded else np.zeros((0, 2))
    if not len(sizes := sizes[sizes[:, 0] > 0]):
        sizes = np.array([image.size for image in images.probe()])
    widths, heights = np.log(sizes).T
    area, aspect = np.median(widths + heights), np.median(widths - heights)
    height, width = math.exp((area - aspect) / 2), math.exp((area + aspect) / 2)
    return max(1, round(height)), max(1, round(width))
