"""The commands that repeat a run."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from densenas.cli import search_commands
from densenas.cli.report.contents import RunContents
from densenas.search.settings import Recipe
from densenas.search.stages import Plan


def _flags(command: click.Command, plan: Plan, settings: Recipe) -> Iterator[object]:
    """Those that the settings need beyond the nearest preset."""

    def changes(preset: str) -> Mapping[str, object]:
        base = settings.preset(preset)
        return {key: value for key, value in settings if value != getattr(base, key)}

    preset = min(settings.PRESETS, key=lambda name: len(changes(name)))
    values = {"data": plan.data.source or "DATA", **changes(preset)}
    if preset != "default":
        values["preset"] = preset
    # A time limit would give another schedule on another machine.
    if values.pop("max_minutes", None):
        values["steps"] = plan.total_steps
    for option in command.params:
        if (value := values.get(str(option.name))) is not None:
            yield from option.opts[:1] if value is True else (option.opts[0], value)


def commands(contents: RunContents) -> list[str]:
    run, lines = contents.run, []
    if plan := contents.search_plan:
        words = ["search", "run", *_flags(search_commands.run, plan, plan.settings)]
        height, width = plan.space.input_size
        by_macs = ["--macs", "--space", plan.space.name, "--input-size", f"{height}x{width}"]
        words += ["--lut", run.table] if plan.table_hash else by_macs
        if target := plan.settings.target:
            budget = ":".join(f"{end:g}" for end in dict.fromkeys(target))
            words += ["--target-ms" if plan.table_hash else "--target-mmacs", budget]
        if contents.search and contents.search.target:
            words += ["--margin", contents.search.margin_percent, "--no-measure"]
        lines.append([*words, "--out", "again"])
    if training := contents.train_plan:
        source = Path("again") if plan else run.architecture
        flags = [*_flags(search_commands.train, training, training.settings)]
        flags += ["--init", "MODEL"] if training.init_sha256 else []
        lines.append(["search", "train", source, *flags, "--out", "again"])
        lines.append(["densenas", "export", "onnx", "again"])
    return [shlex.join(map(str, line)) for line in lines]
