"""What every command does: read `densenas.toml`, report errors, and print text or JSON.

Commands import the library inside their bodies, so that `--help` does not import torch.
"""

import io
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click
from tqdm import tqdm

from densenas.cli.config import defaults_for
from densenas.cli.options import HELP_GROUPS

_UNSTORED, _DEFAULT = ("force", "host", "python"), click.core.ParameterSource.DEFAULT


@dataclass(frozen=True)
class Output:
    """`values` is what `--json` prints. A `failure` is reported after it, as the exit status."""

    values: Mapping[str, Any]
    lines: Sequence[str]
    next_command: Sequence[object] = ()
    failure: str | None = None


class _Notices(logging.Handler):
    """A warning is shown once, however many stages meet its cause."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            if text in self._warned:
                return
            self._warned.add(text)
            text = f"Warning: {text}"
        tqdm.write(printable(text), file=sys.stderr)


def printable(text: str) -> str:
    """A name from the user's files must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _as_typed(ctx: click.Context) -> str:
    """With what `densenas.toml` added. A report is handed on, so it names no device's address."""
    words = ["densenas", *ctx.command_path.partition(" ")[2].split()]
    if (root := ctx.find_root().command) is not ctx.obj:
        words.insert(1, str(root.name))
    for each in ctx.command.params:
        value = ctx.params.get(name := each.name or "")
        if value is None or name in _UNSTORED or ctx.get_parameter_source(name) == _DEFAULT:
            continue
        if isinstance(value, tuple):
            value = getattr(each.type, "text", ("," if each.nargs == 1 else " ").join)(value)
        flag = each.opts[:1] if isinstance(each, click.Option) else []
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        words += flag * value if isinstance(value, bool) else [*flag, text]
    return shlex.join(words)


class Command(click.Command):
    """`first` names the few flags that most people need. Help then shows the rest in groups."""

    def __init__(self, *arguments: Any, first: Sequence[str] = (), **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._first = first
        self.params.append(click.Option(["--json"], is_flag=True, help="Print one JSON object."))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if not self._first:
            return super().format_options(ctx, formatter)
        records = {p.name or "": r for p in self.get_params(ctx) if (r := p.get_help_record(ctx))}
        for title, pattern in {"Most runs need only": "|".join(self._first), **HELP_GROUPS}.items():
            if names := [name for name in records if re.fullmatch(pattern, name)]:
                with formatter.section(title):
                    formatter.write_dl([records.pop(name) for name in names])
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not {"--help", "-h"} & set(args):
            ctx.default_map = defaults_for(self, ctx.obj)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        from densenas.core.errors import DensenasError, log
        from densenas.core.progress import never_silent
        from densenas.core.storage.run_folder import COMMAND

        as_json, leads = ctx.params.pop("json"), int(os.environ.get("RANK", 0)) == 0
        if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows lacks most letters.
            sys.stdout.reconfigure(errors="backslashreplace")
        handler, level = _Notices(), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO if leads else logging.ERROR)
        began = COMMAND.set(_as_typed(ctx))
        try:
            with never_silent():
                output: Output = super().invoke(ctx)
        except DensenasError as error:
            raise click.ClickException(printable(str(error))) from None
        except OSError as error:
            raise click.ClickException(f"{error}. Check the path, and the free space.") from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        finally:
            COMMAND.reset(began)
            log.removeHandler(handler)
            log.setLevel(level)
        if leads:
            click.echo(json.dumps(output.values) if as_json else printable("\n".join(output.lines)))
            if output.next_command and not output.failure:
                click.echo(f"Next: {shlex.join(map(str, output.next_command))}", err=True)
        if output.failure:
            raise click.ClickException(output.failure)


class Group(click.Group):
    command_class = Command
    group_class = type

    def __init__(self, *arguments: Any, **options: Any) -> None:
        settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
        super().__init__(*arguments, **{**options, "context_settings": settings})

    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order in which they are used."""
        return list(self.commands)
