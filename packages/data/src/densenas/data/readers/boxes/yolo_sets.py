"""What describes a YOLO set: Ultralytics' YAML, Darknet's `.data`, and files of class names."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from densenas.core.errors import DensenasError
from densenas.core.storage.files import read_text
from densenas.data.readers.boxes.export import (
    Description,
    Export,
    Names,
    folder_of,
    joined,
    lies_in,
)
from densenas.data.readers.reader import some, split_of
from densenas.data.readers.tree import Folder

NAME_FILES = "classes.txt", ".names", "_darknet.labels"
# An image that is listed twice is trained on, and so never tested on.
_SPLIT_KEYS = "test", "val", "valid", "train"
_MAX_BYTES = 2**20


def splits_of(export: Export, described: Description) -> dict[str, str]:
    found: dict[str, str] = {}
    for split, source in described.sources:
        if (path := export.root / source).is_dir():
            found |= dict.fromkeys(export.images_in(source), split)
        else:
            lines = [*filter(None, map(str.strip, read_text(path).splitlines()))]
            found |= dict.fromkeys(filter(None, export.listed_images(source, lines)), split)
    return found if "train" in found.values() else {}


def names_in(export: Export, file: str) -> Names:
    lines = read_text(export.root / file, _MAX_BYTES).rstrip().lstrip("\r\n").splitlines()
    return {str(number): name.strip() for number, name in enumerate(lines)}


def _values(export: Export, file: str) -> dict[str, Any]:
    text = read_text(export.root / file, _MAX_BYTES)
    if file.endswith(".data"):
        return dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", text, re.MULTILINE))
    try:
        # Every value stays text, or a class called "no" would become False.
        found = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DensenasError(f"{file} is not valid YAML. Correct it: {error}") from None
    return found if isinstance(found, dict) else {}


def _readings(home: Path, base: str, stated: str) -> Iterator[Path]:
    """What a path may mean. A copy of a set still holds the paths of the machine that made it."""
    whole = posixpath.join(base.replace("\\", "/"), stated.replace("\\", "/"))
    if base and not re.match("/|[A-Za-z]:", whole):
        yield home / whole
    parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
    # Without its split's name, `valid/images` would mean all images.
    last = max((n for n, part in enumerate(parts) if split_of(part)), default=len(parts) - 1)
    yield from (home.joinpath(*parts[start:]) for start in range(max(last, 0) + 1))
    yield home / whole


def _located(export: Export, file: str, base: str, stated: str) -> str | None:
    home = export.root / folder_of(file)
    if not (path := next(filter(Path.exists, _readings(home, base, stated)), None)):
        return None
    if not (name := posixpath.relpath(path.absolute(), export.root.absolute())).startswith(".."):
        return name
    name = export.name_of(path)
    folder = name if path.is_dir() else folder_of(name)
    for each in {folder, re.sub(r"(.*)\bimages\b", r"\1labels", folder)}:
        if (export.root / each).is_dir():
            export.include(Folder(export.root / each))
    return name


def describe(export: Export, file: str) -> Description:
    values, sources = _values(export, file), []
    base = values["path"] if isinstance(values.get("path"), str) else ""
    for key in _SPLIT_KEYS:
        stated = values.get(key) or []
        for each in stated if isinstance(stated, list) else [stated]:
            if isinstance(each, str) and (source := _located(export, file, base, each)):
                sources.append((split_of(key) or key, source))
            elif each != "null":
                export.reader.layout.append(f"{file} lists '{each}' as {key}, which is not there.")
    names = values.get("names") or {}
    if isinstance(names, str):
        names = names_in(export, found) if (found := _located(export, file, "", names)) else {}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    named = {str(number): name.strip() for number, name in pairs if isinstance(name, str)}
    return Description(file, named, "kpt_shape" in values, sources)


def descriptions_in(export: Export) -> list[Description]:
    """Those of an earlier attempt, or of a training, may lie below the set's own."""
    files = []
    for file in export.with_suffix(".yaml", ".yml", ".data"):
        with (export.root / file).open("rb") as stream:
            content = stream.read(_MAX_BYTES).replace(b"\0", b"")  # As UTF-16 has.
        if re.search(rb"(?m)^\W*(names\W*[:=]|train\s*=)", content):
            files.append(file)
    folders, found = {*map(folder_of, files)}, dict[str, Description]()
    for file in files:
        if not any(lies_in(file, other) for other in folders - {folder_of(file)}):
            one = describe(export, file)
            if (first := found.setdefault(folder_of(file), one)) != one:
                raise DensenasError(
                    f"{some([first.file, file])} describe these images differently. Give --data "
                    "the one that you mean."
                )
    return [*found.values()]


class NameFiles:
    """labelImg writes one into each folder, and their orders may differ."""

    def __init__(self, export: Export) -> None:
        self._by_folder: dict[str, dict[str, Names]] = {}
        for file in export.with_suffix(*NAME_FILES):
            self._by_folder.setdefault(folder_of(file), {})[file] = names_in(export, file)

    def _nearest(self, folder: str) -> dict[str, Names]:
        while folder not in self._by_folder and posixpath.basename(folder) not in (".", ".."):
            folder = joined(folder, "..")
        return self._by_folder.get(folder, {})

    def names_for(self, folder: str, described: Description | None) -> Names:
        """For the labels in that folder."""
        found = self._nearest(folder)
        if described and described.names:
            numbers = {name: number for number, name in described.names.items()}
            own = self._by_folder.get(folder, {}).items()
            found = {f: n for f, n in own if any(numbers.get(v, k) != k for k, v in n.items())}
            found = {described.file: described.names, **found}
        found = found or {f: n for own in self._by_folder.values() for f, n in own.items()}
        first = next(iter(found.values()), {})
        if any(names != first for names in found.values()):
            raise DensenasError(
                f"The labels in '{folder}' may go by any of {some(found)}, which number the "
                "classes differently. Keep only the right one."
            )
        return first
