"""The split of a stored run: by its marks, or by the rules of releases that stored none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from densenas.core.errors import DensenasError
from densenas.core.storage.writing import StrPath
from densenas.data.files.stores import Indices
from densenas.data.grouping.copies import exact_groups, joined, merged
from densenas.data.grouping.near_duplicates import cells, is_tiny, unit_length
from densenas.data.grouping.splits import Draws, Mask, draws_of, lowest
from densenas.data.grouping.survey import Survey
from densenas.data.sets.dataset import HELD_OUT_FRACTION, Data, DataRecord
from densenas.data.sets.images import Images
from densenas.data.sources import read_data, with_added

_TWINS, _CLOSE_TWINS = 0.8, 0.9
_LARGE_SHARE, _LARGE_IMAGES, _MOST_SHARE = 0.1, 20, 0.5


def _near_duplicate_groups(rows: Survey, labels: Indices) -> Indices:
    """Images of one class whose textures correlate, whatever the rest of the set is like."""
    links: dict[float, list[Indices]] = {_TWINS: [], _CLOSE_TWINS: []}
    textures, by_class = (
        rows["texture"] * ~is_tiny(rows)[:, None],
        np.argsort(labels, kind="stable"),
    )
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        for cell in cells(textures, members):
            correlations = (units := unit_length(textures[cell])) @ units.T
            for least, found in links.items():
                parts = connected_components(csr_array(correlations > least), directed=False)[1]
                found.append(np.stack([cell, cell[np.unique(parts, return_index=True)[1][parts]]]))
    count, in_class = len(labels), np.bincount(labels)[labels]
    loose, close = (joined(count, np.hstack(found)) for found in links.values())
    limit = np.minimum(np.maximum(_LARGE_SHARE * in_class, _LARGE_IMAGES), _MOST_SHARE * in_class)
    groups = np.where(np.bincount(loose)[loose] > limit, count + close, loose)
    whole_scene = np.bincount(groups)[groups] > _MOST_SHARE * in_class
    return np.where(whole_scene, 2 * count + np.arange(count), groups)


def _by_position(labels: Indices, groups: Indices, fraction: float, seed: int) -> Mask:
    """`fraction` of each class's groups. A class's last one stays."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    shuffled = shuffled[np.isin(shuffled, np.unique(groups, return_index=True)[1])]
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.bincount(labels[shuffled]).cumsum()[:-1]):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return np.isin(groups, groups[held])


class _Release3(Images):
    """Named groups were not joined by near duplicates, and a test set had only what it drew."""

    RULES: ClassVar = {"by_groups": True, "grouping": 1}

    @cached_property
    def groups(self) -> Indices:
        if self.named_groups is not None:
            return merged(self.copies, exact_groups(self.named_groups))
        if self.store.encoded:
            return merged(self.copies, _near_duplicate_groups(self.survey, self.labels))
        return self.copies

    def for_testing(self, fraction: float) -> Mask:
        return lowest(self._draws(fraction, b""), self.labels, self.groups, fraction)

    def _draws(self, fraction: float, salt: bytes) -> Draws:
        units = self.copies if self.named_groups is None else self.groups
        return draws_of(self._hashes(salt), units, self.groups, fraction)


class _Release2(_Release3):
    """Only copies stayed together."""

    RULES: ClassVar = {"by_groups": False, "grouping": 1}

    @cached_property
    def groups(self) -> Indices:
        return self.copies

    def for_search(self, fraction: float, seed: int) -> Mask:
        return _by_position(self.labels, self.copies, fraction, seed)


class _Release1(_Release2):
    """Not even copies did."""

    def for_search(self, fraction: float, seed: int) -> Mask:
        return _by_position(self.labels, np.arange(len(self)), fraction, seed)


def _under(kind: type[Images], data: Data, by_position: bool = False) -> Data:
    if data.unsplit is None:
        return replace(data, train=data.train.split_like(kind), test=data.test.split_like(kind))
    images = data.unsplit.split_like(kind)
    if by_position and type(images) is kind:
        held = _by_position(images.labels, np.arange(len(images)), HELD_OUT_FRACTION, 0)
    else:
        held = images.for_testing(HELD_OUT_FRACTION)
    train, test = images.parted(held)
    return replace(data, train=train, test=test, unsplit=images)


def split_by_position(data: Data) -> Data:
    """As the models of release 0.1 had it, which do not record their training images."""
    return _under(_Release2, data, by_position=True)


def splits_like(record: DataRecord, data: Data) -> Iterator[Data]:
    """The splits that the release which stored this record may have made."""
    if record.grouping == Images.RULES["grouping"]:
        data = data if data.train.RULES == Images.RULES else _under(Images, data)
        yield data
        if (images := data.unsplit) and (held := images.marked(record.held_out)) is not None:
            yield replace(data, train=images.where(~held), test=images.where(held))
    elif record.by_groups:
        yield _under(_Release3, data)
    elif data.train.named_groups is None:
        kind = _Release2 if record.content_fingerprint else _Release1
        yield from (_under(kind, data, by_position) for by_position in (False, True))


def load_recorded(record: DataRecord, source: StrPath | None = None) -> Data:
    """Read as the run read it, from where it was or from `source`."""
    data = read_data(source or record.source or "", record.reading, record.readers == 1)
    if not record.added_labels:
        return data
    return with_added([*splits_like(record, data)][-1], record.added_labels)


def _readings(record: DataRecord, data: Data) -> Iterator[Data]:
    """Only boxes and the versions of a photo were read otherwise."""
    may_differ = data.train.originals is not None or data.train.LABELS != Images.LABELS
    if may_differ and record.readers == 1 and data.source and not data.as_released:
        with suppress(DensenasError):
            if (
                then := read_data(data.source, data.reading, True)
            ).train.LABELS == data.train.LABELS:
                yield then
    yield data


def split_as(data: Data, records: Sequence[DataRecord]) -> Data:
    """Split and scaled as in the first record that has these training images, if one does."""
    for record in records:
        for split in (s for read in _readings(record, data) for s in splits_like(record, read)):
            if split.train.fingerprint == record.train_fingerprint:
                return split.scaled_to(record.pixel_range)
    return data
