"""Commands that look at a space, an architecture, data or the machine."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from densenas.cli import next_steps, options, text
from densenas.cli.command import Command, Group, Output
from densenas.core.progress import ms_text


@click.group(cls=Group)
def space() -> None:
    """Search spaces."""


@space.command("show")
@click.argument("name", metavar="SPACE")
@options.lut
@options.data
@options.shape
def show_space(name: str, lut: str | None, data: str | None, **flags: Any) -> Output:
    """A space's blocks and size, and its range of latency if a table covers it."""
    from densenas.cli import resolving
    from densenas.core import DensenasError
    from densenas.core.errors import log
    from densenas.core.spaces.encoding import Encoding

    table, reshaped = resolving.optional_table(lut), bool(data or any(flags.values()))
    found = resolving.space(name, data, flags)
    if table and not reshaped and table.space.name == found.name:
        known = table.space
        found = found.for_boxes(known.finest_stride) if known.finds_boxes else found
        found = found.at_sizes(known.sizes).adapt(None, known.channels, known.classes)
        found = found.for_int8(table.conditions.int8_form)
    encoding, range_ms = Encoding(found), None
    macs = encoding.cost_range(encoding.costs(lambda part: part.macs))
    counts = {"blocks": found.tail_index, "edges": len(encoding.edges), "paths": found.path_count}
    rows = []
    for index in range(found.tail_index):
        targets = (j for i, j in encoding.edges if i == index)
        leads_to = " ".join("tail" if j == encoding.tail else str(j) for j in targets)
        own_ops = " ".join(found.own_ops(index))
        rows.append([index, found.shape(index), len(encoding.stacks[index]), leads_to, own_ops])
    head = ["Block", "Shape", "Stacking", "Leads to", "Its own ops" * any(r[-1] for r in rows)]
    lines = [
        *text.columns([head, *rows]),
        text.field("Size", ", ".join(f"{count:,} {what}" for what, count in counts.items())),
        text.field("Ops", ", ".join(name for name in encoding.op_names if "+" not in name)),
        text.field(
            "MACs", f"{macs[0] / 1e6:,.1f} to {macs[1] / 1e6:,.1f} million at {found.input_shape}"
        ),
    ]
    try:
        if table:
            table.check_fits(found)
            range_ms = table.range_ms(encoding)
            span = " to ".join(map(ms_text, range_ms))
            lines.append(text.field("Latency", f"{span} with {table.conditions}"))
    except DensenasError as error:
        if lut:
            raise
        log.info("No latency range. %s", error)
    values = {**counts, "range_macs": macs, "range_ms": range_ms}
    return Output({**values, "space": found.model_dump(mode="json")}, lines)


@space.command("init")
@click.argument("out", metavar="[FILE]", default="space.toml")
@click.option(
    "--from", "preset", default="mobile", show_default=True, help="The space to start from."
)
@options.data
@options.shape
@options.force
def init_space(out: str, preset: str, data: str | None, force: bool, **flags: Any) -> Output:
    """Write a commented space to edit."""
    from densenas.cli import resolving
    from densenas.core import write_space

    write_space(resolving.space(preset, data, flags), out, force=force)
    table = ["--out", Path(out).with_suffix(".lut.json")] * Path("lut.json").exists()
    following = ["latency", "build-lut", "--space", out, *table]
    return Output({"path": out}, [text.field("Written", out)], following)


@click.group(cls=Group)
def arch() -> None:
    """Architectures."""


@arch.command("show")
@click.argument("source", metavar="ARCH")
@options.input_size
def show_arch(source: str, input_size: tuple[int, int] | None) -> Output:
    """A network's layers, MACs and parameters."""
    from densenas.core import load_architecture

    network = load_architecture(source, input_size)
    layers = [
        {"layer": part.key, "output": str(part.output), "macs": part.macs, "params": part.params}
        for part in network.segments
    ]
    rows = [[p.key, p.output, f"{p.macs:,}", f"{p.params:,}"] for p in network.segments]
    total = ["Total", "", f"{network.macs:,}", f"{network.params:,}"]
    values = {"macs": network.macs, "params": network.params, "layers": layers}
    lines = text.columns([["Layer", "Output", "MACs", "Parameters"], *rows, total])
    return Output({**values, "architecture": network.to_dict()}, lines)


@arch.command()
@click.argument("source", metavar="ARCH")
@click.argument("out")
@options.force
def convert(source: str, out: str, force: bool) -> Output:
    """Write OUT: a .json architecture, a .safetensors model, or else the authors' net_config."""
    from densenas.core import convert

    convert(source, out, force=force)
    return Output({"path": out}, [text.field("Written", out)])


@click.group(cls=Group)
def data() -> None:
    """Images and labels."""


def _data_as_argument(command: Callable[..., Output]) -> Callable[..., Output]:
    @functools.wraps(command)
    def named(source: str | None, data: str | None, **flags: Any) -> Output:
        return command(data=source or data, **flags)

    return click.argument("source", metavar="[DATA]", required=False)(named)


@data.command()
@_data_as_argument
@options.data
def check(data: str | None) -> Output:
    """Read every image, and report the layout, classes, sizes, copies and unreadable files."""
    from densenas.core.errors import log
    from densenas.search import check_data, load_data

    if data is None:
        raise click.UsageError("Name the data: a path, or a name such as sample.")
    result = check_data(images := load_data(data))
    for warning in result.warnings[len(images.warnings) :]:
        log.warning("%s", warning)
    following = ["densenas", "run", *text.named_data(data), *next_steps.new_run_flags()]
    return Output(
        result.model_dump(mode="json"), text.data_check(result), following, result.problem
    )


@click.command(cls=Command)
@options.host
def doctor() -> Output:
    """Which backends work, how quickly, and how to mend those that do not."""
    from densenas.core.cards import list_cards
    from densenas.core.networks.devices import torch_problem
    from densenas.latency import check_backends
    from densenas.latency.doctor import TIMED_NETWORK, TIMED_PX

    checks, cards = check_backends(), list_cards()
    problem = torch_problem(0) if cards else None
    trains_on = cards[0].name if cards and not problem else "CPU"
    rows = [
        [
            *(check.backend, "CPU" if check.gpu is None else f"GPU {check.gpu}"),
            f"works: {check.conditions.device}, {check.conditions.versions[check.backend]}"
            if check.conditions
            else f"no: {check.problem}",
        ]
        for check in checks
    ]
    times = sorted(
        (ms, f"--backend {c.backend} --precision {kind}" + f" --gpu {c.gpu}" * (c.gpu is not None))
        for c in checks
        for kind, ms in c.latency_ms.items()
    )
    lines = [
        *text.columns(rows),
        f"{TIMED_NETWORK} at {TIMED_PX} px, at batch 1 on one thread. Other networks may rank "
        "otherwise.",
        *text.columns(["", ms_text(ms), flags] for ms, flags in times),
        f"Search and training use this machine's {trains_on}. {problem or ''}".strip(),
        *(f"The fastest choice is: {flags}" for _, flags in times[:1]),
    ]
    backends = [check.model_dump(mode="json") for check in checks]
    values = {"backends": backends, "trains_on": trains_on, "torch_problem": problem}
    return Output({**values, "fastest": times[0][1] if times else None}, lines)
