"""The `latency` command."""

from pathlib import Path
from typing import Any

import click

from densenas.cli import next_steps, options, text, timing_text
from densenas.cli.command import Group, Output
from densenas.core.progress import ms_text

_LISTED_CHANGES = 20
_SHOWN = {
    "space",
    "conditions",
    "created",
    "environment",
    "complete",
    "error",
    "calibration",
    "cache_term",
    "pace",
}


@click.group(cls=Group)
def latency() -> None:
    """Measure a device's ops into a table, and predict or time networks."""


def _summary(table: Any, path: str) -> Output:
    from densenas.core.spaces.encoding import Encoding

    values = {**table.model_dump(mode="json", include=_SHOWN), "path": path}
    values |= {"entries": len(table.entries), "hash": table.content_hash, "doubts": table.doubts}
    lines = [text.field("Table", path), *text.table(table)]
    if table.complete:
        low, high = values["range_ms"] = table.range_ms(Encoding(table.space))
        lines.append(text.field("Range", f"{ms_text(low)} to {ms_text(high)}"))
    return Output(values, lines)


def _search_command(out: str, data: str | None) -> list[object]:
    named = ["--lut", out] if out != "lut.json" else []
    return ["search", "run", *named, *text.named_data(data), *next_steps.new_run_flags()]


@latency.command("build-lut")
@options.space
@options.data
@options.shape
@options.backend
@options.max_seconds
@click.option("--out", default="lut.json", show_default=True, help="The table to make or extend.")
@options.force
@options.host
def build_lut(
    space: str | None,
    data: str | None,
    max_seconds: float | None,
    out: str,
    force: bool,
    **flags: Any,
) -> Output:
    """Measure every op of a space (by default, mobile). Run again, it measures what is missing."""
    from densenas.cli import resolving
    from densenas.latency import build_table

    settings, more = resolving.backend(flags, shared=True)
    fitted = resolving.space(space, data, flags)
    table = build_table(fitted, out, settings, more_gpus=more, max_seconds=max_seconds, force=force)
    summary = _summary(table, out)
    return Output(summary.values, summary.lines, _search_command(out, data))


@latency.command()
@click.argument("arch")
@options.lut
@options.input_size
def predict(arch: str, lut: str | None, input_size: tuple[int, int] | None) -> Output:
    """Predict a network's latency, layer by layer."""
    from densenas.cli import resolving
    from densenas.core.sources.resolve import find_source
    from densenas.latency import predict
    from densenas.latency.tables.table import size_for

    found, table = find_source(arch), resolving.table(lut, arch)
    architecture = size_for(found, table, input_size).architecture
    table.warn_if_unreliable()
    result = predict(architecture, table)
    rows = [[part.layer, ms_text(part.ms), f"{part.share:.1%}"] for part in result.layers]
    interval = f" ({' to '.join(map(ms_text, result.interval_ms))})" if result.interval_ms else ""
    lines = [
        *text.columns(rows),
        text.field("Predicted", ms_text(result.predicted_ms) + interval),
        text.field("For", table.conditions),
    ]
    named = ["--lut", lut] if lut else []
    named += ["--input-size", text.pixels(input_size)] if input_size else []
    return Output(result.model_dump(mode="json"), lines, ["latency", "measure", arch, *named])


@latency.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--layers", is_flag=True, help="Also show where the time goes.")
@options.lut
@options.backend
@options.input_size
@options.budget
@options.check
@options.max_seconds
@options.host
def measure(models: tuple[str, ...], lut: str | None, check: bool, **flags: Any) -> Output:
    """Time an ONNX or .tflite file, an engine, a run or an architecture. Several are compared."""
    from densenas.cli import resolving
    from densenas.latency import measure, measure_together

    table = resolving.optional_table(lut, models[0])
    settings, _ = resolving.backend(flags, table)
    if models[1:]:
        together = measure_together(models, table, settings, **flags)
        failure = text.unless_met(*together.models) if check else None
        lines = timing_text.side_by_side(together)
        return Output(together.model_dump(mode="json"), lines, failure=failure)
    result = measure(models[0], table, settings, **flags)
    lines = [*timing_text.layers(result), *text.measurement(result)]
    return Output(result.to_dict(), lines, failure=text.unless_met(result) if check else None)


@latency.command()
@options.lut
@click.option("--nets", default=100, show_default=True, help="Random networks to time.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0))
@click.option("--plot", metavar="FILE", help="A .png, .svg or .pdf. [default: beside the table]")
@options.max_seconds
@options.host
def validate(
    lut: str | None, nets: int, seed: int, plot: str | None, max_seconds: float | None
) -> Output:
    """Score the table on fresh random networks."""
    from densenas.cli import resolving
    from densenas.latency import plot_validation, validate
    from densenas.latency.measuring.validation import plot_format

    table = resolving.table(lut)
    plot = plot or f"{Path(lut or resolving.DEFAULT_TABLE).with_suffix('')}-validation.png"
    plot_format(plot)
    result = validate(table, nets, seed, max_seconds=max_seconds)
    plot_validation(result, plot)
    rivals = {
        "Table": result,
        "Table, drift uncorrected": result.uncorrected,
        "Raw sum": result.raw_sum,
        "Line on MACs": result.mac_baseline,
    }
    rows = [
        [
            name,
            *(f"{value:.1f}%" for value in (s.mape_percent, s.worst_percent)),
            *(f"{share:.0%}" for share in (s.within_5_percent, s.within_10_percent)),
            f"{s.spearman:.4f}",
        ]
        for name, s in rivals.items()
    ]
    head = ["Mean error", "Worst", "Within 5%", "Within 10%", "Spearman"]
    lines = [
        *text.columns([[f"{len(result.points)} networks", *head], *rows]),
        f"Two timings of one network differ by {result.repeatability_percent:.1f}% on average.",
        text.field("Timed with", result.conditions),
        text.field("Plot", plot),
    ]
    return Output({**result.model_dump(mode="json"), "plot": plot}, lines)


@latency.command()
@click.argument("file", default="lut.json")
@click.option("--csv", metavar="FILE", help="Also write every entry to this CSV file.")
@options.force
def show(file: str, csv: str | None, force: bool) -> Output:
    """What a table was measured under, and how far it can be trusted."""
    from densenas.latency import Table, write_csv

    table = Table.load(file)
    if csv:
        write_csv(table, csv, force=force)
    return _summary(table, file)


@latency.command()
@click.argument("old")
@click.argument("new")
def diff(old: str, new: str) -> Output:
    """What changed between two tables, op by op."""
    from densenas.latency import Table, diff_tables

    result = diff_tables(Table.load(old), Table.load(new))
    lines = [text.field("Conditions", change) for change in result.conditions or ["the same"]]
    lines += [text.field("Space", change) for change in result.space]
    counts = (
        f"{len(result.entries)} in both, {len(result.added)} added, {len(result.removed)} removed"
    )
    lines.append(text.field("Entries", counts))
    if result.entries:
        median = f"median {result.median_change_percent:+.1f}%"
        lines.append(text.field("Change", f"{median}; the largest follow, and --json lists all"))
        lines += text.columns(
            [e.key, ms_text(e.old_ms), ms_text(e.new_ms), f"{e.change_percent:+.1f}%"]
            for e in result.entries[:_LISTED_CHANGES]
        )
    return Output(result.model_dump(mode="json"), lines)


@latency.command("import")
@click.argument("file")
@click.option("--out", default="lut.json", show_default=True, help="The table to write.")
@options.force
def import_(file: str, out: str, force: bool) -> Output:
    """Convert the DenseNAS authors' TITAN Xp table."""
    from densenas.latency import import_table

    summary = _summary(import_table(file, out, force=force), out)
    return Output(summary.values, summary.lines, _search_command(out, None))
