"""The groups that names give: the images of one part, one video, one patient or one photo."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from densenas.core.errors import DensenasError
from densenas.data.files.stores import DIGEST, digest
from densenas.data.grouping.copies import exact_groups, merged
from densenas.data.grouping.splits import Mask
from densenas.data.readers.reader import Reader, composed, some
from densenas.data.sets.dataset import Data
from densenas.data.sets.images import Images
from densenas.data.sets.leakage import lone_group

# Roboflow makes up to 50. More images of one name were all uploaded under it.
_MOST_VERSIONS = 51


def group_in_path(pattern: str, path: str) -> str:
    """What the pattern's brackets match, or else all that it matches. Empty without a match."""
    if match := re.search(composed(pattern), composed(path)):
        return "/".join(filter(None, match.groups() or [match[0]]))
    return ""


def unmerged(cells: list[str], reader: Reader) -> list[str]:
    """A spreadsheet saves merged cells as a name on the first row, and blanks below it."""
    repeats = any(one and one == other for one, other in pairwise(cells))
    if repeats or not cells[0] or cells.count("") < len(cells) / 4:
        return cells
    reader.layout.append("A blank group is that of the row above, as merged cells are saved.")
    filled = cells[:1]
    for cell in cells[1:]:
        filled.append(cell or filled[-1])
    return filled


def _key(group: str) -> str:
    """A spreadsheet turns 007 into 7, and pandas may turn that into 7.0."""
    return re.sub(r"^0*(\d+)(?:\.0)?$", r"\1", composed(group).strip().casefold())


def group_digest(group: str) -> bytes:
    return digest(_key(group).encode(errors="surrogateescape"))


def _with_groups(images: Images, groups: Sequence[str], reader: Reader) -> Images:
    settings, titles = reader.settings, [*map(images.store.title, images.indices)]
    flag = "--group-column" if settings.group_column else "--group-pattern"
    keys = [*map(_key, groups)]
    lone = [title for title, key in zip(titles, keys, strict=True) if not key]
    if len({*keys} - {""}) < 2 and settings.names_groups:
        raise DensenasError(
            f"{flag} gives fewer than two groups. Make it tell apart the parts in images such as "
            f"{some(titles[:2])}."
        )
    if lone and settings.names_groups:
        reader.warnings.append(
            f"{flag} gives no group for {len(lone):,} images, so only their near duplicates are "
            f"kept with them: {some(lone)}."
        )
    reader.layout.append(
        f"The images are in {len({*keys} - {''}):,} groups, such as "
        f"{some([*dict.fromkeys(filter(None, groups))][:2])}. No split parts a group."
    )
    hashes = [
        group_digest(group) if key else lone_group(title)
        for group, key, title in zip(groups, keys, titles, strict=True)
    ]
    return replace(images, named_groups=np.array(hashes, DIGEST))


def _with_originals(images: Images, reader: Reader) -> Images:
    """Roboflow calls each version of a photo NAME_jpg.rf.HASH.jpg."""
    titles = [*map(images.store.title, images.indices)]
    found = [re.search(r"([^/]+?)\.rf\.[0-9A-Za-z]{16,}", title) for title in titles]
    # Photos of different classes may have had the same name.
    kinds = images.labels if type(images) is Images else np.zeros(len(images), int)
    keys = [match and f"{kind} {match[1]}" for match, kind in zip(found, kinds, strict=True)]
    counts = Counter(filter(None, keys))
    if not (photos := {key for key, count in counts.items() if 1 < count <= _MOST_VERSIONS}):
        return images
    reader.layout.append(
        f"By Roboflow's names, {sum(counts[key] for key in photos):,} images are versions of "
        f"{len(photos):,} photos. No split parts those of one photo."
    )
    names = (key if key in photos else title for key, title in zip(keys, titles, strict=True))
    return replace(images, originals=np.array([*map(lone_group, map(str, names))], DIGEST))


def _kept_for_testing(images: Images, test: Mask, reader: Reader) -> Mask:
    """Those of the user's test images whose groups are not trained on. None, if that is most."""
    known = [
        exact_groups(own) for own in (images.named_groups, images.originals) if own is not None
    ]
    groups = merged(*known) if known else np.arange(len(images))
    if not (parted := test & np.isin(groups, groups[~test])).any():
        return test
    anew = 2 * parted.sum() > test.sum()
    reader.warnings.append(
        f"{parted.sum():,} of your {test.sum():,} test images share a group with training images, "
        f"so {'all images are split again, by group' if anew else 'they are trained on'}."
    )
    kept: Mask = test & ~parted & (not anew)
    return kept


def split_data(
    images: Images, test_count: int, names: Sequence[str], groups: Sequence[str], reader: Reader
) -> Data:
    """The last `test_count` images are the user's test images. `groups` has one for each image."""
    called, images = {}, images if reader.as_released else _with_originals(images, reader)
    if reader.settings.names_groups or any(groups):
        images = _with_groups(images, groups, reader)
        assert images.named_groups is not None
        called = {k: g for k, g in zip(images.named_groups.tolist(), groups, strict=True) if g}
    test = _kept_for_testing(images, np.arange(len(images)) >= len(images) - test_count, reader)
    return replace(Data.of(images.where(~test), images.where(test), names), group_names=called)
