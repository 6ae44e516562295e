"""The formats of boxes that are not read. Such a set must never pass for class folders."""

import re

_NUMBER = rb"[ \t]+-?[\d.]+"
_JSON = ".json", ".jsonl", ".ndjson", ".manifest"
# Each name, with the ends of its files' names and what they hold. The first that fits counts.
_FORMATS = {
    "Edge Impulse's format": ((".labels",), rb'"boundingBoxes"\s*:\s*(\{|\[\s*\{)'),
    "Create ML's format": (_JSON, rb'"coordinates"\s*:\s*\{'),
    "Label Studio's own format": ((*_JSON, ".csv"), rb'(rectangle|polygon|ellipse)labels"'),
    "VIA's format": ((*_JSON, ".csv"), rb"shape_attributes"),
    "Supervisely's format": (_JSON, rb'"exterior"\s*:'),
    "Datumaro's format": (_JSON, rb'"label_id"\s*:[^{}]*"bbox"'),
    "Scalabel's format": (_JSON, rb'"box2d"\s*:'),
    "SageMaker's format": (_JSON, rb'"groundtruth/object-detection"'),
    "a format of its own": (
        _JSON,
        rb'"(bbox(es)?|[bB]ounding_?[bB]ox(es)?|boxes|x_?min|topX)"\s*:',
    ),
    "CVAT's format for video": ((".xml",), rb"<track [^>]*>\s*<(box|polygon) "),
    "TensorFlow's records": ((".tfrecord", ".record"), rb"image/object/bbox"),
    "KITTI's format": ((".txt",), rb"\A[A-Za-z]\S*(%b){14}" % _NUMBER),
    "DOTA's format": ((".txt",), rb"(?m)^[\d.]+(%b){7}[ \t]+[A-Za-z]" % _NUMBER),
    "rows with names for class numbers": ((".txt",), rb"\A[A-Za-z][A-Za-z _-]*(%b){4}\s" % _NUMBER),
    "the format of Keras' YOLO": ((".txt",), rb"(?i)\.(jpe?g|png) (\d+,){4}\d"),
    "a sheet without headings": ((".csv",), rb"(?i)\A[^\n]*\.(jpe?g|png)(,[\d.]+){4},[A-Za-z]"),
    "a sheet with each box in one cell": (
        (".csv",),
        rb'(?i)\A[^\n]*[,;]"?(bbox(es)?|boxes)"?[,;\r\n]',
    ),
}
SUFFIXES = tuple({suffix: None for suffixes, _ in _FORMATS.values() for suffix in suffixes})


def unread_format(file: str, content: bytes) -> str | None:
    head = content[: 2**20]
    fitting = (
        name
        for name, (suffixes, mark) in _FORMATS.items()
        if file.lower().endswith(suffixes) and re.search(mark, head)
    )
    return next(fitting, None)
