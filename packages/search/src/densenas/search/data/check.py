"""Reading every image once, before hours are spent on them."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from densenas.core.files import Record, StrPath
from densenas.core.progress import Progress
from densenas.search.data.decoding import UnreadableImageError
from densenas.search.data.images import Data
from densenas.search.data.loading import load_data
from densenas.search.data.stores import Store

_CHUNK_IMAGES = 256
_LISTED_SIZES = 10


class DataCheck(Record):
    """`counts` is each class's training and test images. `sizes` are the commonest, as HxW."""

    classes: int
    train_images: int
    test_images: int
    test_held_out: bool
    counts: dict[str, tuple[int, int]]
    largest_class_percent: float
    sizes: dict[str, int]
    distinct_sizes: int
    grey_images: int
    unreadable: tuple[str, ...]


def _look(store: Store, index: int) -> tuple[str, bool] | str:
    try:
        image = store.open(index)
    except UnreadableImageError as error:
        return str(error)
    return f"{image.height}x{image.width}", image.mode == "L"


def check_data(source: StrPath | Data) -> DataCheck:
    """Read every image once.

    Args:
        source: The images, or what `load_data` takes.

    Returns:
        The classes, counts, sizes and unreadable files.

    Raises:
        DensenasError: The data cannot be found or understood.
    """
    data = load_data(source)
    sizes: Counter[str] = Counter()
    grey, unreadable, sets = 0, [], (data.train, data.test)
    with ThreadPoolExecutor(4) as pool, Progress("Checking", sum(map(len, sets)), "images") as bar:
        for images in sets:
            for chunk in np.array_split(images.indices, 1 + len(images) // _CHUNK_IMAGES):
                for found in pool.map(partial(_look, images.store), chunk):
                    if isinstance(found, str):
                        unreadable.append(found)
                    else:
                        sizes[found[0]] += 1
                        grey += found[1]
                bar.update(len(chunk))
    counts = np.array([np.bincount(s.labels, minlength=len(data.class_names)) for s in sets])
    return DataCheck(
        classes=len(data.class_names),
        train_images=len(data.train),
        test_images=len(data.test),
        test_held_out=data.test_held_out,
        counts=dict(zip(data.class_names, counts.T.tolist(), strict=True)),
        largest_class_percent=100 * counts[0].max() / counts[0].sum(),
        sizes=dict(sizes.most_common(_LISTED_SIZES)),
        distinct_sizes=len(sizes),
        grey_images=grey,
        unreadable=tuple(unreadable),
    )
