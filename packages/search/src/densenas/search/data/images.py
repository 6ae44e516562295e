"""Labelled images, wherever they are kept."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from densenas.core.errors import DensenasError
from densenas.search.data.copies import copy_groups, exact_groups, merged
from densenas.search.data.decoding import UnreadableImageError
from densenas.search.data.depth import PixelRange
from densenas.search.data.released_twins import released_twin_groups
from densenas.search.data.splitting import (
    Draws,
    Mask,
    by_position,
    draws_of,
    enough_to_test,
    lowest,
)
from densenas.search.data.stores import DIGEST, Digests, Indices, Store, digest
from densenas.search.data.survey import Survey, survey
from densenas.search.data.twins import Distances, merged_by_twins, reaches, twin_groups

_PROBED_IMAGES = 64
_CACHED = {"digests", "survey", "copies", "groups", "reach"}
GROUPING = 2


@dataclass(frozen=True)
class Images:
    """Some of a store's images, and their labels.

    `named_groups` holds a digest of each image's group, if the user named the groups.
    `grouping` is 1 where groups are found and held out as release 0.3 did it.
    """

    store: Store
    indices: Indices
    labels: Indices
    named_groups: Digests | None = None
    grouping: int = GROUPING

    @classmethod
    def of(cls, store: Store, labels: Sequence[int] | NDArray[np.integer]) -> "Images":
        return cls(store, np.arange(len(labels)), np.asarray(labels, np.int64))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, positions: Indices) -> "Images":
        named = None if self.named_groups is None else self.named_groups[positions]
        part = Images(
            self.store, self.indices[positions], self.labels[positions], named, self.grouping
        )
        vars(part).update({key: vars(self)[key][positions] for key in vars(self).keys() & _CACHED})
        return part

    def where(self, mask: Mask) -> "Images":
        return self.take(np.flatnonzero(mask))

    def renumbered(self, numbers: Indices) -> "Images":
        """With `numbers[label]` for each label."""
        other = replace(self, labels=numbers[self.labels])
        vars(other).update({key: vars(self)[key] for key in vars(self).keys() & _CACHED})
        return other

    def grouped_as(self, grouping: int) -> "Images":
        if grouping == self.grouping:
            return self
        other = replace(self, grouping=grouping)
        vars(other).update(
            {key: vars(self)[key] for key in vars(self).keys() & _CACHED - {"groups"}}
        )
        return other

    def parted(self, held: Mask) -> tuple["Images", "Images"]:
        """The rest, and those that are held out."""
        if not held.any():
            raise DensenasError(
                "There are too few different images to hold some out. Add images that are not "
                "copies, and that show other parts."
            )
        return self.where(~held), self.where(held)

    def split(
        self, fraction: float, seed: int, by_copies: bool = False
    ) -> tuple["Images", "Images"]:
        """The rest, and `fraction` of each class, as earlier releases drew them."""
        groups = self.copies if by_copies else np.arange(len(self))
        return self.parted(by_position(self.labels, groups, fraction, seed))

    def held_out(self, fraction: float, salt: bytes = b"", by_groups: bool = True) -> Mask:
        """About `fraction`. The name of an image's group decides, or its own name or content.

        With one `salt`, a smaller fraction is part of a larger one. Without `by_groups`, only
        copies stay together.
        """
        groups = self.groups if by_groups else self.copies
        return lowest(self._draws(groups, fraction, salt), self.labels, groups, fraction)

    def for_testing(self, fraction: float) -> Mask:
        """At least about `fraction`, with some groups of every class that has several."""
        choose = enough_to_test if self.grouping == GROUPING else lowest
        return choose(self._draws(self.groups, fraction, b""), self.labels, self.groups, fraction)

    def _draws(self, groups: Indices, fraction: float, salt: bytes) -> Draws:
        names, copies = [self.store.name(index) for index in self.indices], self.copies
        if self.named_groups is not None:
            keys = self.named_groups.tolist()
            copies = exact_groups(self.named_groups) if self.grouping == GROUPING else groups
        elif None in names:
            keys = self.digests.tolist()
        else:
            keys = [str(name).encode(errors="surrogateescape") for name in names]
        hashes = np.array([digest(salt + key) for key in keys], DIGEST)
        return draws_of(hashes, copies, groups, fraction)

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
        """How unlike each image another may be, and still be its near twin."""
        return reaches(self.survey, self.labels)

    @cached_property
    def groups(self) -> Indices:
        """A number for each image, shared with its copies, its named group and its near twins."""
        named = None if self.named_groups is None else exact_groups(self.named_groups)
        if not self.store.encoded or (named is not None and self.grouping != GROUPING):
            return self.copies if named is None else merged(self.copies, named)
        if self.grouping != GROUPING:
            return merged(self.copies, released_twin_groups(self.survey, self.labels))
        if named is None:
            return merged(self.copies, twin_groups(self.survey, self.reach, self.labels))
        return merged(exact_groups(self.digests), merged_by_twins(self.survey, self.reach, named))

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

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
        total = hashlib.sha256(self.labels.tobytes())
        for index in self.indices:
            total.update(self.store.identity(index))
        return total.hexdigest()[:16]


def copies_in(*sets: Images) -> Indices:
    """A number for each image of these sets, which its copies share.

    Images in an array have one size, so only exact copies are looked for among those.
    """
    if sets[0].store.encoded:
        return copy_groups(np.concatenate([images.survey for images in sets]))
    return exact_groups(np.concatenate([images.digests for images in sets]))


def usual_size(images: Images) -> tuple[int, int]:
    """A height and a width with the median proportions, and the median number of pixels."""
    sizes = images.survey["size"] if images.store.encoded else np.zeros((0, 2))
    if not len(sizes := sizes[sizes[:, 0] > 0]):
        sizes = np.array([image.size for image in images.probe()])
    widths, heights = np.log(sizes).T
    area, aspect = np.median(widths + heights), np.median(widths - heights)
    return max(1, round(math.exp((area - aspect) / 2))), max(
        1, round(math.exp((area + aspect) / 2))
    )
