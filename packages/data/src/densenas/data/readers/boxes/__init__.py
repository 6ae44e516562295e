"""Boxes, as labelling tools export them. Each format is one file behind `BoxFormat`.

Three rules hold for all. A label belongs to the image that its own tool would give it to. Every
label file is read, or named with the reason. What can be read in two ways is refused.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes import unread
from densenas.data.readers.boxes.base import MAX_SET_BYTES, BoxFormat
from densenas.data.readers.boxes.coco import Coco
from densenas.data.readers.boxes.cvat import Cvat
from densenas.data.readers.boxes.export import Export
from densenas.data.readers.boxes.labelme import LabelMe
from densenas.data.readers.boxes.sheet import BoxSheet
from densenas.data.readers.boxes.voc import Voc
from densenas.data.readers.boxes.yolo import Yolo
from densenas.data.readers.boxes.yolo_sets import describe, descriptions_in
from densenas.data.readers.reader import Reader, some
from densenas.data.readers.tree import Folder

_Kinds = Sequence[type[BoxFormat]]
_FORMATS: _Kinds = Yolo, Coco, Voc, LabelMe, Cvat, BoxSheet
_DESCRIPTIONS = ".yaml", ".yml", ".data"
# Of the files that can only be meant for their boxes.
FILE_SUFFIXES = ".json", ".xml", *_DESCRIPTIONS
NAMES = "YOLO, COCO, Pascal VOC, LabelMe, CVAT for images or CSV"


def _content(path: Path) -> bytes:
    """JSON and XML may have their first box anywhere."""
    is_nested = path.suffix.lower() in (".json", ".xml")
    with suppress(OSError), path.open("rb") as stream:
        content = stream.read(min(path.stat().st_size, MAX_SET_BYTES if is_nested else 2**16))
        return content.replace(b"\0", b"") if b"\0" in content[:4] else content  # As UTF-16 has.
    return b""


def _kind_of(file: str, content: bytes, kinds: _Kinds) -> type[BoxFormat] | None:
    able = (kind for kind in kinds if file.lower().endswith(kind.SUFFIXES))
    return next((kind for kind in able if kind.recognises(content)), None)


def _formats(export: Export, files: Sequence[str], kinds: _Kinds) -> list[BoxFormat]:
    """Each with its files, and first those whose labels have a place of their own."""
    own: dict[type[BoxFormat] | None, list[str]] = defaultdict(list)
    foreign: dict[str, str] = {}
    for file in files:
        kind = _kind_of(file, content := _content(export.root / file), kinds)
        if not kind and (name := unread.unread_format(file, content)):
            foreign[file] = name
        else:
            own[kind].append(file)
    found = [one for kind in kinds if (one := kind(export, own[kind])).is_present]
    if foreign and not (found or export.reader.as_released):
        file, name = next(iter(foreign.items()))
        raise DensenasError(
            f"{export.root / file} holds boxes in {name}, which cannot be read. Export them as "
            f"{NAMES}. To classify the images instead, give --labels classes."
        )
    for one in sorted(found, key=lambda one: one.LISTS_IMAGES):
        left = [file for file in own[None] if file.lower().endswith(one.SUFFIXES)]
        one.take_unrecognised(left)
        own[None] = sorted({*own[None]} - {*one.files})
    if found:
        _name_unread(export, found, files, foreign)
    return sorted(found, key=lambda one: not one.has_own_layout)


def _name_unread(
    export: Export, found: list[BoxFormat], files: Sequence[str], foreign: dict[str, str]
) -> None:
    for name in dict.fromkeys(foreign.values()):
        export.reader.warnings.append(
            f"These files hold boxes in {name}, and are not read: "
            f"{some(file for file in foreign if foreign[file] == name)}."
        )
    read = {file for one in found for file in one.files}
    with_labels = {image for file in read for image in export.images_for(file)} if foreign else ()
    export.unknown.update(i for f in foreign for i in export.images_for(f) if i not in with_labels)
    # Text files also list names and images, or are meant for people.
    suffixes = tuple({suffix for one in found for suffix in one.SUFFIXES} - {".txt"})
    alike = (file for file in files if file.lower().endswith(suffixes))
    if others := [file for file in alike if file not in read and file not in foreign]:
        export.reader.warnings.append(
            f"These files hold no boxes, or repeat another's, and are not read: {some(others)}."
        )


def boxes_in(root: Folder, reader: Reader) -> list[BoxFormat]:
    export = Export(root, reader)
    export.descriptions = descriptions_in(export)
    kinds = _FORMATS[:4] if reader.as_released else _FORMATS
    suffixes = [suffix for kind in kinds for suffix in kind.SUFFIXES]
    found = _formats(export, export.with_suffix(*suffixes, *unread.SUFFIXES), kinds)
    return found[:1] if reader.as_released else found


def boxes_of(file: Path, reader: Reader) -> list[BoxFormat]:
    """Those that one file holds or describes. There are none if it is of another kind."""
    if reader.as_released and not file.name.lower().endswith(FILE_SUFFIXES):
        return []
    if file.name.lower().endswith(_DESCRIPTIONS):
        export = Export(Folder(file.parent), reader)
        export.descriptions = [describe(export, file.name)]
        return _formats(export, export.with_suffix(".txt"), [Yolo])
    kinds, content = [kind for kind in _FORMATS if kind.LISTS_IMAGES], _content(file)
    if not (_kind_of(file.name, content, kinds) or unread.unread_format(file.name, content)):
        return []
    # COCO's own layout has the images beside the folder of annotations.
    root, name = Folder(folder := file.parent.resolve()), file.name
    if not (root.entries.images or root.children) and "annot" in folder.name.lower():
        root, name = Folder(folder.parent), f"{folder.name}/{name}"
    return _formats(Export(root, reader), [name], kinds)
