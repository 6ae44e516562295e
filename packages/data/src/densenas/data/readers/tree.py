"""Walking folders: each is listed once, links are followed, and loops are not."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from densenas.data.files.image_files import HEIC_SUFFIXES
from densenas.data.files.videos import is_video

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", *HEIC_SUFFIXES),
)
_LITTER = (".", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class _Entries:
    folders: list["Folder"]
    images: list[str]
    others: list[str]

    @property
    def videos(self) -> list[str]:
        """They are among the `others`. One that is named as a photo is a phone's part of that."""
        found = [*filter(is_video, self.others)]
        stems = {Path(name).stem for name in self.images} if found else set()
        return [name for name in found if Path(name).stem not in stems]


class Folder:
    """`dangling` collects the links that lead nowhere, for the whole tree."""

    def __init__(self, path: Path, parent: "Folder | None" = None, linked: bool = False) -> None:
        self.path, self.name, self.parent, self.linked = path, path.name, parent, linked
        self.real: Path = parent.real / path.name if parent and not linked else path.resolve()
        self.dangling: list[Path] = parent.dangling if parent else []

    def _lies_in(self, folder: Path) -> bool:
        return self.real.is_relative_to(folder) or bool(
            self.parent and self.parent._lies_in(folder)
        )

    @cached_property
    def entries(self) -> _Entries:
        found = _Entries([], [], [])
        with os.scandir(self.path) as listed:
            for entry in listed:
                if entry.name.startswith(_LITTER):
                    continue
                # Not `exists` of a Path, which raises an error for some broken links.
                if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                    self.dangling.append(Path(entry))
                elif entry.is_dir():
                    child = Folder(Path(entry), self, entry.is_symlink())
                    if not (child.linked and self._lies_in(child.real)):
                        found.folders.append(child)
                    continue
                is_image = entry.name.lower().endswith(IMAGE_SUFFIXES)
                (found.images if is_image else found.others).append(entry.name)
        found.folders.sort(key=lambda folder: folder.name)
        return found

    def walk(self) -> Iterator["Folder"]:
        """This folder and those below, each once: under its own name, if it has one here."""
        seen, plain, links = set(), [self], deque[Folder]()
        while plain or links:
            folder = plain.pop() if plain else links.popleft()
            if folder.real not in seen:
                seen.add(folder.real)
                yield folder
                for child in folder.entries.folders:
                    (links if child.linked else plain).append(child)

    @cached_property
    def children(self) -> list["Folder"]:
        """Those with images or videos in or below them."""
        folders = self.entries.folders
        return [f for f in folders if any(e.entries.images or e.entries.videos for e in f.walk())]

    def wrappers(self) -> list["Folder"]:
        """This folder, and each below it that is the only one with images, as archives leave."""
        found = [self]
        while len(found[-1].children) == 1:
            found += found[-1].children
        return found

    def images(self, root: Path, with_videos: bool = False) -> Iterator[str]:
        """All in or below it, by their paths from `root`."""
        for folder in self.walk():
            prefix = "".join(f"{part}/" for part in folder.path.relative_to(root).parts)
            names = folder.entries.images + (folder.entries.videos if with_videos else [])
            yield from (prefix + name for name in names)
