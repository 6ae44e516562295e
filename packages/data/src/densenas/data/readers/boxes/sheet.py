"""A sheet with a row for each box, as TensorFlow's tools, Roboflow and makesense.ai write it."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

from densenas.core.errors import DensenasError
from densenas.data.readers.boxes.base import SHARES, BoxFormat, Labelled, Outline, stated_size
from densenas.data.readers.columns import LABEL_COLUMNS, heading_key
from densenas.data.readers.reader import some, split_of
from densenas.data.readers.sheets import sheet_rows

_CORNERS = [
    names.split()
    for names in ("xmin ymin xmax ymax", "x1 y1 x2 y2", "left top right bottom", "xtl ytl xbr ybr")
]
# For each way to name a point of the box: how much of its width and its height lie before that.
_POINTS = {
    **dict.fromkeys([("xmin", "ymin"), ("left", "top"), ("bboxx", "bboxy")], 0.0),
    **dict.fromkeys([("xcenter", "ycenter"), ("centerx", "centery"), ("cx", "cy")], 0.5),
    ("x", "y"): None,
}
_SIDES = ("bboxwidth", "bboxheight"), ("boxwidth", "boxheight"), ("w", "h"), ("width", "height")
_IMAGE = "filename file filepath path imagepath imagename image imageid img name"


def _keys(cells: Sequence[str]) -> list[str]:
    return [heading_key(cell).replace("_", "") for cell in cells]


def _box_columns(keys: list[str]) -> tuple[list[str], float | None] | None:
    """Their names, and what `_POINTS` says of the first two. That is -1 for two corners."""
    found: list[tuple[list[str], float | None]] = [(names, -1) for names in _CORNERS]
    found += [([*point, *sides], share) for point, share in _POINTS.items() for sides in _SIDES]
    return next((one for one in found if {*one[0]} <= {*keys}), None)


def _points(cells: list[str], share: float) -> list[float]:
    try:
        # A decimal comma, unless it may stand before thousands.
        x, y, third, fourth = (float(re.sub(r"(?<=^0),|,(?!\d{3}$)", ".", cell)) for cell in cells)
    except ValueError:
        return []
    if share < 0:
        return [x, y, third, fourth]
    width, height = max(third, 0), max(fourth, 0)
    return [
        x - share * width,
        y - share * height,
        x + (1 - share) * width,
        y + (1 - share) * height,
    ]


class BoxSheet(BoxFormat):
    NAME, SUFFIXES, BOX_MARK = "CSV", (".csv", ".tsv"), "\n"
    HAS_GROUP_FIELDS, has_own_layout = True, True

    @classmethod
    def recognises(cls, content: bytes) -> bool:
        lines = content[: 2**16].decode("utf-8-sig", "replace").split("\n")[:10]
        return any(_box_columns(_keys(re.split('[\t;,"]+', line.strip()))) for line in lines)

    def _columns(self, file: str, header: list[str]) -> dict[str, int]:
        settings, keys = self.export.reader.settings, _keys(header)
        given = {
            "label": settings.label_column,
            "split": settings.split_column,
            "group": settings.group_column,
        }
        if lacking := [name for name in given.values() if name and _keys([name])[0] not in keys]:
            raise DensenasError(f"{file} has no column {some(lacking)}. Choose from {header[:20]}.")
        usual = {"image": _IMAGE.split(), "label": [*LABEL_COLUMNS, "name"], "split": ["split"]}
        usual |= {"width": ["imagewidth", "width"], "height": ["imageheight", "height"]}
        found: dict[str, int] = {}
        for role, names in (usual | {role: [name] for role, name in given.items() if name}).items():
            places = [keys.index(key) for key in _keys(names) if key in keys]
            if free := [place for place in places if place not in found.values()]:
                found[role] = free[0]
        if not {"image", "label"} <= found.keys():
            raise DensenasError(
                f"{file} holds boxes, and needs a column called filename and one called class. It "
                f"has {header[:20]}. Rename them, or give --label-column."
            )
        return found

    def _read(self, file: str) -> Iterator[Labelled]:
        self.content(file)
        numbered = sheet_rows(self.export.root / file)
        header = next(row for _, row in numbered if _box_columns(_keys(row)))
        names, share = _box_columns(keys := _keys(header)) or ([], None)
        if share is None:
            raise DensenasError(
                f"In {file}, x and y may be a box's corner or its centre. Call them xmin and ymin, "
                "or x_center and y_center."
            )
        of_box = [*map(keys.index, names)]
        columns = {role: n for role, n in self._columns(file, header).items() if n not in of_box}
        rows = [(number, row + [""] * (len(header) - len(row))) for number, row in numbered]
        paths = [*dict.fromkeys(row[columns["image"]] for _, row in rows)]
        images = dict(zip(paths, self.labelled(file, paths), strict=True))
        place = partial("{}, row {}".format, file)
        for number, row in rows:
            cells, box = {role: row[n] for role, n in columns.items()}, [row[n] for n in of_box]
            if owner := images[cells["image"]]:
                owner.size = stated_size(cells.get("width"), cells.get("height"))
                owner.split = split_of(cells.get("split", "")) or owner.split
                owner.group = cells.get("group", "")
                points = [] if any(row[len(header) :]) else _points(box, share)
                owner.outlines += [Outline(cells["label"], points, place, number)] * any(box)
        found = [*filter(None, images.values())]
        outlines = [each for one in found for each in one.outlines]
        in_shares = all(value <= 1.5 for each in outlines for value in each.points)
        used = frozenset(each.label for each in outlines)
        for one in found:
            one.size, one.classes = SHARES if in_shares else one.size, used or None
            yield one

    def read(self) -> Iterator[Labelled]:
        for file in self.files:
            yield from self._read(file)
