"""Images of two sources as one set."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from densenas.search.data.depth import PixelRange
from densenas.search.data.images import Images
from densenas.search.data.seen import lone_group
from densenas.search.data.stores import DIGEST, Digests, Store


@dataclass
class _Interleaved(Store):
    """Even numbers are the first store's, and odd ones the second's."""

    stores: tuple[Store, Store]
    encoded: bool

    def open(
        self, index: int, at_least_px: int | None = None, pixel_range: PixelRange | None = None
    ) -> Image.Image:
        return self.stores[index % 2].open(index // 2, at_least_px, pixel_range)

    def identity(self, index: int) -> bytes:
        return self.stores[index % 2].identity(index // 2)

    def content(self, index: int) -> bytes:
        return self.stores[index % 2].content(index // 2)

    def name(self, index: int) -> str | None:
        return self.stores[index % 2].name(index // 2)

    def title(self, index: int) -> str:
        return self.stores[index % 2].title(index // 2)


def _groups(images: Images) -> Digests:
    if images.named_groups is not None:
        return images.named_groups
    return np.array([lone_group(images.store.title(n)) for n in images.indices], DIGEST)


def together(first: Images, second: Images) -> Images:
    """Their classes must have the same numbers."""
    named = first.named_groups is not None or second.named_groups is not None
    return Images(
        _Interleaved((first.store, second.store), first.store.encoded and second.store.encoded),
        np.concatenate([2 * first.indices, 2 * second.indices + 1]),
        np.concatenate([first.labels, second.labels]),
        np.concatenate([_groups(first), _groups(second)]) if named else None,
    )
