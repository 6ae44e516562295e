"""Finding the file that a sheet names by an id, or without its folder."""

import os
from functools import cached_property
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.search.data.readers.reader import composed, some
from densenas.search.data.readers.splits import split_of
from densenas.search.data.readers.tree import IMAGE_SUFFIXES, Folder


def _parts(name: str) -> list[str]:
    """Without the extension, the case, or the leading zeros that a spreadsheet drops."""
    *folders, file = composed(name).lower().split("/")
    stem = file.rpartition(".")[0] if file.endswith(IMAGE_SUFFIXES) else file
    return [*folders, stem.lstrip("0") if stem.isdecimal() else stem]


class Locator:
    """Names are paths from `root`, and only images in or below it are looked for."""

    def __init__(self, root: Path) -> None:
        self.root, self.searched = root, 0

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in Folder(self.root).images(self.root):
            found.setdefault(_parts(name)[-1], []).append(name)
        return found

    def find(self, name: str, label: str, split: str) -> str:
        """A name that leads to no file stays as it is, and is reported as unreadable."""
        if os.path.isfile(self.root / name):  # noqa: PTH113
            return name
        wanted = _parts(name)
        found = [
            n for n in self._by_stem.get(wanted[-1], []) if _parts(n)[-len(wanted) :] == wanted
        ]
        for suits in (
            lambda n: n.endswith(f"/{name}") or n.rpartition(".")[0].endswith(name),
            lambda n: split in map(split_of, n.split("/")[:-1]),
            lambda n: label in n.split("/")[:-1],
        ):
            found = [*filter(suits, found)] or found
        if found[1:]:
            raise DensenasError(
                f"'{name}' may be any of {some(sorted(found))} in {self.root}. Give the sheet the "
                "whole paths."
            )
        self.searched += bool(found)
        return found[0] if found else name
