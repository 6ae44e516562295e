"""The `densenas` command, and the three that are also installed by themselves."""

import click

from densenas.cli.command import Group
from densenas.cli.commands import inspect, pipeline
from densenas.cli.commands.export import export
from densenas.cli.commands.latency import latency
from densenas.cli.commands.search import search


@click.group(
    cls=Group,
    commands=[
        *(pipeline.demo, pipeline.run, pipeline.label, pipeline.report, latency, search, export),
        *(inspect.space, inspect.arch, inspect.data, inspect.doctor),
    ],
)
@click.version_option(package_name="densenas")
def densenas() -> None:
    """Images, a device and a latency budget in; a trained network that meets it out."""


# Whichever is run, `densenas.toml` is checked against all commands.
for _entry_point in (densenas, latency, search, export):
    _entry_point.context_settings["obj"] = densenas
