"""`densenas.toml`: any flag, in a section named after its command."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

CONFIG = Path("densenas.toml")
_SHARED = (
    *("data", "lut", "gpu", "class-depth", "no-splits"),
    *("label-column", "split-column", "labels", "exact-labels", "pixel-range"),
    *("group-column", "group-pattern", "host", "python"),
)


def defaults_for(command: click.Command, root: click.Group) -> dict[str, Any]:
    """The file's values for that command. A mistake in any section under `root` is reported."""
    if not CONFIG.exists():
        return {}
    from densenas.core.errors import DensenasError
    from densenas.core.storage.files import read_toml
    from densenas.core.storage.run_folder import RunFolder

    try:
        stored = read_toml(CONFIG)
    except DensenasError as error:
        raise click.ClickException(str(error)) from None
    shared = {key: stored.pop(key) for key in _SHARED if key in stored}
    own = dict(_sections(root, stored, "")).get(command, {})
    flags = _flags(command)
    found = {flags[key]: str(value) for key, value in shared.items() if key in flags} | own
    here = RunFolder(".")
    if {"host", "python"} & found.keys() and (here.holds_search or here.holds_training):
        raise click.ClickException(
            f"This {CONFIG} lies inside a run, which someone may have sent, so its host and python "
            "are not used. Remove them from it, and give --host or --python."
        )
    return found


def _flags(command: click.Command) -> dict[str, str]:
    return {flag.lstrip("-"): str(p.name) for p in command.params for flag in p.opts}


def _sections(
    command: click.Command, values: Mapping[str, Any], name: str
) -> Iterator[tuple[click.Command, dict[str, Any]]]:
    if isinstance(command, click.Group):
        for key, inner in values.items():
            if key not in command.commands or not isinstance(inner, dict):
                raise click.ClickException(
                    f"{CONFIG}: '{name}{key}' is not a command's section, such as [search.run] or "
                    f"[latency.build-lut]. Only {', '.join(_SHARED)} stand outside one."
                )
            yield from _sections(command.commands[key], inner, f"{name}{key}.")
        return
    flags, found = _flags(command), {}
    for key, value in values.items():
        if (flag := key.replace("_", "-")) not in flags or isinstance(value, list | dict):
            raise click.ClickException(
                f"{CONFIG}: [{name[:-1]}] has no setting '{key}' of that kind. Give text, a number "
                f"or true for one of: {', '.join(flags)}."
            )
        # As text, so that it is checked just as the flag is.
        found[flags[flag]] = str(value)
    yield command, found
