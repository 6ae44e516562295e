"""Filling in the examples, and writing them beside a file."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from densenas.core.errors import log
from densenas.core.graphs.quantization import weight_levels
from densenas.core.networks.model import Model
from densenas.core.sources.model_header import FLAT_LEVELS, ModelHeader
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import examples_folder
from densenas.core.storage.writing import write_atomic
from densenas.export.interface import PixelInterface
from densenas.export.record import Export
from densenas.latency.backends.formats import GraphFormat


def _verb(model: Model | ModelHeader) -> str:
    """What its programs are named after."""
    return "detect" if model.architecture.finds_boxes else "classify"


def example(name: str, model: Model | ModelHeader, export: Export | None, **values: Any) -> str:
    """For that export of the model. Without one, for the file that an export writes by default."""
    folder = files(__package__)
    loader = FunctionLoader(
        lambda template: folder.joinpath(f"{template}.jinja").read_text("utf-8")
    )
    environment = Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"python": ascii}
    form = export and export.conditions.int8_form
    how, pixels = model.preprocessing, bool(export and export.input_type == "uint8")
    bgr = bool(export and export.bgr)
    return environment.get_template(name).render(
        file=Path(export.path).name if export else "model.onnx",
        verb=_verb(model),
        boxes=model.architecture.finds_boxes,
        how=how,
        pixels=pixels,
        bgr=bgr,
        flat_levels=FLAT_LEVELS,
        input=PixelInterface(how, bgr).metadata["input"] if pixels else "",
        overflows=bool(form and weight_levels(form) == 127),
        threads=export.conditions.threads if export else 1,
        **values,
    )


def write_examples(export: Export, model: Model, kind: GraphFormat) -> None:
    """Each ends in a checksum, by which one that the user has changed is known, and kept."""
    for name in kind.EXAMPLES:
        path = examples_folder(Path(export.path)) / name.replace("program", _verb(model))
        mark = f"\n{'//' if path.suffix == '.cpp' else '#'} As densenas wrote it: "
        if path.exists():
            old, _, checksum = path.read_text("utf-8", "replace").rpartition(mark)
            if checksum.strip() != short_hash(old):
                log.info("%s has your changes, and is kept. Delete it for a new one.", path)
                continue
        text = example(name, model, export, in_folder=True)
        write_atomic(path, f"{text}{mark}{short_hash(text)}\n".encode())
