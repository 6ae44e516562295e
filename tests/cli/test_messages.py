"""Help, warnings and advice: each says a thing once, and only where it applies."""

import ast
import logging
import re
import time
from pathlib import Path

from helpers import (
    ROOT,
    TINY_TOML,
    brightness_data,
    invoke,
    made_up_table,
    tiny_space,
    write_folders,
)

from densenas.cli.main import densenas
from densenas.core import progress
from densenas.core.errors import log
from densenas.core.spaces import dense
from densenas.data.readers.named import NAMED

FLAG = r"(?<![\w-])--[a-z][a-z0-9-]+"
RUNS_FLAGS = {flag for each in densenas.commands["run"].params for flag in each.opts}
# These answer a flag or a command that `run` lacks, so it never prints them.
NEVER_IN_RUN = {
    "engine.py": {"--batch-range"},
    "interface.py": {"--bgr"},
    "source.py": {"--bgr", "--input"},
    "validation.py": {"--nets"},
    "comparison.py": {"--randoms", "--seeds"},
    "derivation.py": {"--points"},
    "initial_weights.py": {"--init"},
}
OTHER_PROGRAMS = r"Docker|patchelf|pip |torchrun|-m venv"


def test_the_help_of_run_shows_every_flag_once_and_the_main_ones_first():
    page = invoke("run", "--help").stdout
    first, *others = re.split(r"^[A-Z][\w ]+:$", page, flags=re.M)[1:]
    listed = [
        re.findall(FLAG, " ".join(re.findall(r"^  (-[\w-]+(?:, \S+)?)", group, re.M)))
        for group in (first, *others)
    ]
    assert sorted(flag for group in listed for flag in group) == sorted({*RUNS_FLAGS, "--help"})
    assert listed[0][:2] == ["--data", "--target-ms"] and len(listed[0]) <= 8
    assert len(others) > 3


def messages_in(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    pieces = {piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
    texts = [node for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant)]
    return [ast.unparse(node) for node in texts if node not in docstrings and node not in pieces]


def flags_of_commands_named_in(message):
    def flags(command):
        inner = getattr(command, "commands", {}).values()
        return {f for each in command.params for f in each.opts}.union(*map(flags, inner))

    found = set()
    for quoted in re.findall(r"`(?:densenas )?([a-z][^`]*)`", message):
        command = densenas
        for word in quoted.split():
            command = getattr(command, "commands", {}).get(word, command)
        found |= flags(command) if command is not densenas else set()
    return found


def test_advice_names_the_command_of_any_flag_that_run_lacks():
    strays = []
    for path in (ROOT / "packages").glob("*/src/densenas/**/*.py"):
        if path.is_relative_to(ROOT / "packages/cli") or "--" not in path.read_text():
            continue
        for message in messages_in(path):
            lacking = (
                set(re.findall(FLAG, message)) - RUNS_FLAGS - NEVER_IN_RUN.get(path.name, set())
            )
            if lacking - flags_of_commands_named_in(message) and not re.search(
                OTHER_PROGRAMS, message
            ):
                strays.append(f"{path.name}: {message}")
    assert not strays


def test_two_classes_have_no_top_5_and_ignored_columns_are_named_once():
    images = sorted(write_folders(Path("pets"), each=20).glob("*/*"))
    rows = [f"{path},{path.parent.name},note {n}" for n, path in enumerate(images)]
    Path("sheet.csv").write_text("\n".join(["image,label,remark", *rows]))
    made_up_table(tiny_space(channels=3, classes=2)).save("table.json")
    flags = ["--data", "sheet.csv", "--lut", "table.json", "--search-epochs", 1, "--epochs", 1]
    result = invoke("run", *flags)
    assert result.stderr.count("columns are ignored") == 1
    assert "top-1" in result.stdout and "top-5" not in result.stdout
    assert "top-5" not in Path("run/report.html").read_text().lower()


def test_the_demo_does_not_warn_of_its_own_settings(monkeypatch):
    Path("presets").mkdir()
    Path("presets/small.toml").write_text(TINY_TOML)
    monkeypatch.setattr(dense, "_PRESETS", Path("presets"))
    monkeypatch.setitem(NAMED, "sample", lambda: brightness_data(100))
    monkeypatch.setattr("densenas.latency.timer.Timer.default_budget_s", lambda *_: 0.1)
    result = invoke("demo")
    assert result.exit_code == 0, result.stderr
    assert "cut short" not in result.stderr + Path("demo/report.html").read_text()


def test_work_that_says_nothing_gets_a_sign_of_life_and_work_that_talks_does_not(
    monkeypatch, caplog
):
    monkeypatch.setattr(progress, "_SILENCE_S", 0.3)
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    caplog.set_level(logging.INFO, log.name)
    with progress.never_silent():
        for _ in range(20):
            log.info("A step.")
            time.sleep(0.02)
        assert set(said) == {"A step."}
        until_s = time.monotonic() + 10
        while len(said) == 20 and time.monotonic() < until_s:
            time.sleep(0.02)
    assert said[20].startswith("Still working")
