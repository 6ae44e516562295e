"""LiteRT's standard metadata, by which MediaPipe prepares a frame and names the classes.

It is a FlatBuffer of its own, and the labels lie in a ZIP archive at the end of the file.
"""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from densenas.core.errors import require
from densenas.core.graphs.onnx_writer import BOXES_NAME
from densenas.core.ops.layers import NOVELTY
from densenas.latency.backends.litert.runtime import INSTALL
from densenas.latency.backends.litert.tflite.file import TfliteFile, schema

_KEY = "TFLITE_METADATA"
# Numbers from the metadata's schema.
_FEATURES, _IMAGE, _NORMALISATION, _AXIS_LABELS, _RGB, _GREY = 1, 2, 1, 2, 1, 2
# A table is its fields by their numbers. An integer is a byte, and a union is two fields.
_Table = dict[int, Any]


def _packed(root: _Table) -> bytes:
    builder = require("flatbuffers", INSTALL).Builder(1024)

    def offset(field: object) -> int:
        if isinstance(field, str):
            return int(builder.CreateString(field))
        if isinstance(field, dict):
            offsets = {n: offset(each) for n, each in field.items() if not isinstance(each, int)}
            builder.StartObject(max(field, default=-1) + 1)
            for number, each in field.items():
                if number in offsets:
                    builder.PrependUOffsetTRelativeSlot(number, offsets[number], 0)
                else:
                    builder.PrependUint8Slot(number, each, 0)
            return int(builder.EndObject())
        assert isinstance(field, list)
        if not (tables := [offset(each) for each in field if isinstance(each, dict)]):
            return int(builder.CreateNumpyVector(np.array(field, np.float32)))
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())

    builder.Finish(offset(root), b"M001")
    return bytes(builder.Output())


def _input(name: str, channels: int, how: Mapping[str, list[float]] | None) -> _Table:
    """Floats need to say `how` they are normalised."""
    found: _Table = {0: name, 3: {0: _IMAGE, 1: {0: _GREY if channels == 1 else _RGB}}}
    if how:
        mean, std = ([255 * value for value in how[key]] for key in ("mean", "std"))
        found[4] = [{0: _NORMALISATION, 1: {0: mean, 1: std}}]
    return found


def described(
    file: TfliteFile, source: int, results: Sequence[int], metadata: Mapping[str, str]
) -> bytes:
    """The whole file. The standard has no words for our rows of boxes, or for BGR."""
    entries = {key: text.encode() for key, text in metadata.items()}
    names, image = [file.tensors[n].name for n in results], file.tensors[source]
    is_bgr = metadata.get("input", "").endswith("BGR")
    if "preprocessing" not in metadata or names[0] == BOXES_NAME or is_bgr:
        return file.to_bytes(source, results, entries)
    is_float = image.type == schema().TensorType.FLOAT32
    how = json.loads(metadata["preprocessing"]) if is_float else None
    classes = json.loads(metadata["class_names"])
    labels = {name: ["unknown"] if name == NOVELTY else classes for name in names}
    outputs: list[_Table] = [
        {0: name, 3: {0: _FEATURES, 1: {}}, 6: [{0: f"{name}.txt", 2: _AXIS_LABELS}]}
        for name in names
    ]
    graph: _Table = {2: [_input(image.name, image.shape[-1], how)], 3: outputs}
    entries[_KEY] = _packed({0: "densenas", 3: [graph], 7: "1.0.0"})
    with zipfile.ZipFile(whole := io.BytesIO(file.to_bytes(source, results, entries)), "a") as end:
        for name, own in labels.items():
            lines = "".join(f"{' '.join(label.splitlines())}\n" for label in own)
            # Without a date, the same model always gives the same file.
            end.writestr(zipfile.ZipInfo(f"{name}.txt"), lines.encode(errors="replace"))
    return whole.getvalue()


def undescribed(content: bytes) -> bytes:
    """Without the signature and the standard metadata, which earlier releases did not write."""
    model, builder = (
        schema().ModelT.InitFromPackedBuf(content),
        require("flatbuffers", INSTALL).Builder(2**16),
    )
    if model.metadata and model.metadata[-1].name == _KEY.encode():
        del model.metadata[-1], model.buffers[-1]
    model.signatureDefs = None
    builder.Finish(model.Pack(builder))
    return bytes(builder.Output())
