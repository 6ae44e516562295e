"""Finding the image that a sheet or a file of labels names."""

import os
import re
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from densenas.core.errors import DensenasError
from densenas.data.readers.reader import composed, some, split_of
from densenas.data.readers.tree import IMAGE_SUFFIXES, Folder


def _parts(name: str) -> list[str]:
    """Without the extension, the case, or the leading zeros that a spreadsheet drops."""
    *folders, file = composed(name).lower().split("/")
    stem = file.rpartition(".")[0] if file.endswith(IMAGE_SUFFIXES) else file
    return [*folders, stem.lstrip("0") if stem.isdecimal() else stem]


def _server_path(name: str) -> str | None:
    """What an address or a whole path holds of a file's path. The address is never visited."""
    if not re.match(r"/|[A-Za-z][\w+.-]*:/", name):
        return None
    with suppress(ValueError):
        address = urlsplit(name)
        if address.netloc or "/local-files/" in address.path:
            # Label Studio serves local files as /data/local-files/?d=PATH.
            return parse_qs(address.query).get("d", [unquote(address.path)])[0]
    return name


def _shared_end(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(first), reversed(second))))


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

    def _ending_alike(self, path: str) -> list[str]:
        """Those with the longest end of another machine's path."""
        # Label Studio puts eight digits before the name of an upload.
        for spelt in (path, unquote(path), re.sub(r"/[0-9a-f]{8}-([^/]*)$", r"/\1", unquote(path))):
            wanted = _parts(spelt)
            shared = {n: _shared_end(_parts(n), wanted) for n in self._by_stem.get(wanted[-1], [])}
            if shared:
                return [name for name, count in shared.items() if count == max(shared.values())]
        return []

    def find(self, name: str, label: str, split: str) -> str:
        """A name that leads to no file stays as it is, and is reported as unreadable."""
        if os.path.isfile(self.root / name):  # noqa: PTH113
            return name
        wanted = _parts(name)
        same_stem = self._by_stem.get(wanted[-1], [])
        found = [n for n in same_stem if _parts(n)[-len(wanted) :] == wanted]
        found = self._ending_alike(path) if (path := _server_path(name)) else found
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
