"""The files of an export, and which image a label belongs to.

A label never goes to an image merely for having its name: many folders count their frames from 0.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.data.readers.reader import Reader, composed, some, split_of
from densenas.data.readers.tree import IMAGE_SUFFIXES, Folder

_OF_LABELS = "annot[a-z]*|labels?|anns?|xmls?|jsons?|txts?|yolo|voc|coco|gt|boxes"
_OF_IMAGES = "jpe?g|images?|imgs?|photos|frames"
# Folders go by their paths from the root, which is ".".
_Folders = tuple[str, ...]
# Each class's name by its number, as the labels write that.
Names = dict[str, str]


@dataclass(frozen=True)
class Description:
    """What a `file` says of a whole set. `sources` are each split's folders and lists of images."""

    file: str = field(compare=False)
    names: Names
    has_key_points: bool
    sources: list[tuple[str, str]]


def joined(*parts: str) -> str:
    return posixpath.normpath("/".join(filter(None, parts)))


def folder_of(path: str) -> str:
    return posixpath.dirname(path) or "."


def stem_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def lies_in(path: str, folder: str) -> bool:
    return folder == "." or f"{path}/".startswith(f"{folder}/")


def split_in(path: str) -> str | None:
    """That of the nearest folder which names one."""
    return _split_of_folder(folder_of(path))


@cache
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_of, reversed(folder.split("/")))), None)


def _key(name: str) -> str:
    return composed(name).casefold()


def _tails(folder: str) -> list[str]:
    """The longest first."""
    parts = _key(folder).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _subject(folder_name: str) -> str:
    """What `train_labels` shares with `train_images`, and `Annotations` with `JPEGImages`."""
    return re.sub(rf"{_OF_LABELS}|{_OF_IMAGES}|[\W_]", "", folder_name.lower())


class Export:
    """`problems` name the labels that are left out, and `unknown` the images that lack them."""

    def __init__(self, root: Folder, reader: Reader) -> None:
        self.root, self.reader = root.path, reader
        self.problems, self.unknown = list[str](), set[str]()
        self.descriptions: list[Description] = []
        self._images: dict[str, list[str]] = {}
        self._others: dict[str, list[str]] = {}
        self._children: dict[str, set[str]] = defaultdict(set)
        self._homes, self._index = cache(self._homes_of), cache(self._index_of)
        self.include(root)

    def name_of(self, path: Path) -> str:
        return Path(os.path.relpath(path.resolve(), self.root.resolve())).as_posix()

    def include(self, top: Folder) -> None:
        """A set's description may lead to folders outside the root. Add them before all else."""
        above = self.name_of(top.path)
        for folder in top.walk():
            name = self.name_of(folder.path) if above != "." else ""
            name = name or joined(folder.path.relative_to(top.path).as_posix())
            self._images[name], self._others[name] = folder.entries.images, folder.entries.others
            while posixpath.basename(name) not in (".", ".."):
                self._children[folder_of(name)].add(name)
                name = folder_of(name)

    def _below(self, folder: str) -> Iterator[str]:
        yield folder
        for child in self._children.get(folder, ()):
            yield from self._below(child)

    def images_in(self, folder: str) -> list[str]:
        """And below it."""
        return [joined(at, name) for at in self._below(folder) for name in self._images.get(at, ())]

    @property
    def images(self) -> list[str]:
        return [joined(at, name) for at, own in self._images.items() for name in own]

    def with_suffix(self, *suffixes: str) -> list[str]:
        found = ((at, name) for at, own in self._others.items() for name in own)
        return sorted(joined(at, name) for at, name in found if name.lower().endswith(suffixes))

    def _index_of(self, folders: _Folders) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """By name, and by stem: each folder's own images, or else those below it."""
        by_name, by_stem = defaultdict(list), defaultdict(list)
        for folder in folders:
            own = [joined(folder, name) for name in self._images.get(folder, ())]
            for image in own or self.images_in(folder):
                by_name[_key(posixpath.basename(image))].append(image)
                by_stem[_key(stem_of(image))].append(image)
        return by_name, by_stem

    def _called(self, name: str, folders: _Folders) -> list[str]:
        """`name` may lack its extension, or have the one from before a conversion."""
        (by_name, by_stem), key = self._index(folders), _key(name)
        converted = stem_of(key) if key.endswith(IMAGE_SUFFIXES) else ""
        found = by_name.get(key) or by_stem.get(key) or by_stem.get(converted, [])
        exact = [one for one in found if name in (stem_of(one), posixpath.basename(one))]
        return exact or found

    def _homes_of(self, folder: str) -> _Folders:
        """Where the images of a folder of labels lie, as `images/train` for `labels/train`."""
        parts = folder.split("/")
        named = [n for n, part in enumerate(parts) if re.search(_OF_LABELS, part.lower())]
        others: list[str] = []
        for place in reversed(named):
            above, below = joined(*parts[:place]), joined(*parts[place + 1 :])
            own = joined(above, parts[place])
            beside = sorted(self._children.get(above, set()) - {own})
            alike = [s for s in beside if _subject(posixpath.basename(s)) == _subject(parts[place])]
            twins = [path for s in alike if any(self._index((path := joined(s, below),)))]
            if twins := twins or [s for s in alike if self._images.get(s)]:
                return tuple(twins)
            others += [up] if self._images.get(up := joined(above, below)) else []
            others = others or [joined(s, below) for s in beside]
        return (folder,) if any(self._index((folder,))) or not others else tuple(others)

    def _only(self, file: str, name: str, found: Sequence[str]) -> str | None:
        if found[1:]:
            raise DensenasError(
                f"{file} labels '{name}', which may be any of {some(sorted(found))}. Keep the "
                "labels beside their images, or move the other images away."
            )
        return found[0] if found else None

    def images_for(self, file: str) -> list[str]:
        """Those that a label file is named after: beside it, or else in its folder's twin."""
        folder, stem = folder_of(file), stem_of(file)
        beside = self._called(stem, (folder,)) if self._images.get(folder) else []
        found = beside or self._called(stem, self._homes(folder))
        return [image for image in found if _key(stem_of(image)) == _key(stem)] or found

    def image_for(self, file: str, stated: str | None = None) -> str | None:
        """The name that a file states may be out of date, so its own name comes first."""
        if len(found := self.images_for(file)) != 1 and stated:
            at, _, name = stated.replace("\\", "/").rpartition("/")
            there = joined(folder_of(file), at)
            scope = (there,) if self._images.get(there) else self._homes(folder_of(file))
            named = self._called(name, scope)
            found = [image for image in named if image in found] or found or named
        return self._only(file, stem_of(file), found)

    @cached_property
    def _folders_by_stem(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for folder, names in self._images.items():
            for name in names:
                found[_key(stem_of(name))].add(folder)
        return found

    @cached_property
    def _folders_by_tail(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for folder in filter(self._images.get, self._images):
            for tail in _tails(folder):
                found[tail].append(folder)
        return found

    def _as_stated(self, file: str, stated: str, names: Collection[str]) -> list[str]:
        """The folders that a list may mean by `stated`, from its own folder or from another."""

        def holds(folder: str) -> bool:
            return bool(self._images.get(folder)) and any(self._called(n, (folder,)) for n in names)

        own, homes = folder_of(file), self._homes(folder_of(file))
        for start in (own, *homes * (len(homes) == 1)):
            if holds(folder := joined(start, stated)):
                return [folder]
        longer = self._folders_by_tail.get(_key(joined(stated)), []) if stated else []
        shorter = (joined(at, tail) for tail in _tails(stated) for at in (own, ".") if tail)
        ending = (f for path in shorter for f in self._folders_by_tail.get(_key(path), ()))
        return [*filter(holds, longer)] or [*filter(holds, ending)][:1]

    def _likeliest(
        self, file: str, stated: str, names: Collection[str], folders: Collection[str]
    ) -> _Folders:
        """Of folders that share some of these names, those that the file's place and name mean."""
        words, split = re.split(r"[\W_]", _key(stem_of(file))), split_of(stem_of(file))

        def likeness(folder: str) -> tuple[int, ...]:
            return (
                len({*_tails(folder)} & {*_tails(stated)}),
                any(lies_in(folder, home) for home in self._homes(folder_of(file))),
                sum(part in (*words, _key(stem_of(file))) for part in _key(folder).split("/")),
                _split_of_folder(folder) == (split or split_in(file)),
                bool(re.search(_OF_IMAGES, folder.lower())),
            )

        if not any(sum(bool(self._called(n, (f,))) for f in folders) > 1 for n in names):
            return tuple(sorted(folders))
        best = max(map(likeness, folders))
        return tuple(sorted(folder for folder in folders if likeness(folder) == best))

    def listed_images(self, file: str, paths: Sequence[str]) -> list[str | None]:
        """The image for each path in a file that lists many. It may be another machine's path."""
        pairs = [path.replace("\\", "/").rpartition("/")[::2] for path in paths]
        names_in: dict[str, list[str]] = defaultdict(list)
        for stated, name in pairs:
            names_in[stated].append(name)
        found = {at: set(self._as_stated(file, at, names)) for at, names in names_in.items()}
        # If some of its folders are here, the others are missing and have not been renamed.
        for stated, names in names_in.items() if not any(found.values()) else ():
            keys = {key for name in names for key in (_key(name), _key(stem_of(name)))}
            found[stated].update(*(self._folders_by_stem.get(key, ()) for key in keys))
        scopes = {at: self._likeliest(file, at, names_in[at], found[at]) for at in names_in}
        return [self._only(file, name, self._called(name, scopes[at])) for at, name in pairs]
