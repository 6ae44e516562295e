"""The `export` command. Shells have a builtin of that name, so it is run as `densenas export`."""

from pathlib import Path
from typing import Any

import click

from densenas.cli import options, text
from densenas.cli.command import Group, Output

_common = options.bundle(
    click.argument("source", metavar="[RUN|MODEL|ARCH]", default="run"),
    options.lut,
    click.option("--out", metavar="FILE", help="[default: beside the source]"),
    click.option(
        "--max-error",
        type=click.FloatRange(0),
        metavar="PERCENT",
        help="Fail unless predicted and measured latency are this close.",
    ),
    click.option(
        "--input",
        "input_type",
        type=click.Choice(["float", "uint8"]),
        help="uint8 takes a resized image as it is, and gives probabilities. [default: float]",
    ),
    click.option("--bgr", is_flag=True, help="Take uint8 in OpenCV's order of colours."),
    options.data,
    options.input_size,
    options.budget,
    options.check,
    options.max_seconds,
    options.force,
)


@click.group(cls=Group)
def export() -> None:
    """Write a network for deployment, check it against torch, and time it."""


def _run(
    file_format: str,
    source: str,
    lut: str | None,
    max_error: float | None,
    check: bool,
    **flags: Any,
) -> Output:
    from densenas.cli import resolving
    from densenas.core.errors import log
    from densenas.export import export
    from densenas.search import RunImages

    table = resolving.optional_table(lut, source)
    settings, _ = resolving.backend(flags, table)
    images = RunImages(source, flags.pop("data"))
    result = export(file_format, source, table=table, settings=settings, images=images, **flags)
    if result.frame_notice:
        log.warning("%s", result.frame_notice)
    failure, error = text.unless_met(result) if check else None, result.error_percent
    if max_error is not None and error is None:
        failure = "--max-error needs a prediction and a measurement under the table's conditions."
    elif max_error is not None and not abs(error or 0) <= max_error:
        failure = f"The error of {error:+.1f}% is over --max-error. Run `latency validate`."
    is_run = (Path(source) / "arch.json").is_file()
    command = ["densenas", "report"] if result.trained else ["search", "train"]
    following = [*command, source] if is_run else []
    return Output(result.to_dict(), text.export(result), following, failure)


@export.command()
@_common
@click.option("--dynamic-batch", is_flag=True, help="Accept any batch size.")
@options.backend
@options.host
def onnx(**flags: Any) -> Output:
    """One self-contained ONNX file, at the table's batch size and precision."""
    return _run("onnx", **flags)


@export.command()
@_common
@click.option("--dynamic-batch", is_flag=True, help="Accept any batch size.")
@options.backend
@options.host
def litert(**flags: Any) -> Output:
    """One .tflite file for LiteRT, at the table's batch size and precision."""
    return _run("litert", **flags)


@export.command()
@_common
@click.option(
    "--batch-range", type=options.Numbers("MIN:MAX", ":", int), help="Batch sizes to accept."
)
@options.engine
@options.host
def trt(**flags: Any) -> Output:
    """A TensorRT engine for this card, built with the table's settings."""
    return _run("trt", **flags)
