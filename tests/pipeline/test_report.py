import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from helpers import (
    TINY_TOML,
    assert_the_reports_commands_repeat,
    cli,
    commands_in_report,
    invoke,
    made_up_table,
    tiny_space,
    write_folders,
)

from densenas.cli.command import _as_typed
from densenas.cli.main import densenas
from densenas.latency.measuring.measurement import Measurement
from densenas.search.records import SearchResult

HOSTILE = ("<img src=x onerror=alert(1)>", "$a_{ & \x1b[31m")


def test_the_report_opens_with_the_verdict_and_its_commands_repeat_the_run(finished):
    cli("search", "derive", "--points", 2, "--no-measure", "--margin", 0)
    cli("search", "compare", "--randoms", 1, "--steps", 2, "--no-measure")
    target_ms, stored = (
        SearchResult.load("run/search.json").target,
        Measurement.load("run/measurement.json"),
    )
    for share, median_share, verdict in (
        (1.5, 1.5, "not met"),
        (0.9, 2, "not confirmed"),
        (0.9, 0.9, "met"),
    ):
        # Not comparable, so that a noisy table cannot add its doubts.
        times = {"measured_ms": share * target_ms, "median_ms": median_share * target_ms}
        stored.replace(**times, uncorrected_ms=times["measured_ms"], comparable=False).save(
            "run/measurement.json"
        )
        page = Path(cli("report")["path"]).read_text()
        assert f">The budget is {verdict}.</h1>" in page
        assert "`" not in page and (
            verdict == "met" or re.search("<code>(search derive|latency m)", page)
        )
    assert "&lt;code" not in page and page.count("data:image/svg+xml") == 8
    # The winner rests on timings, so the search's command must find its stored result.
    searched = ["search.json", "search-settings.json", "supernet.safetensors", "arch.json"]
    assert_the_reports_commands_repeat("lut.json", "run/lut.json", *(f"run/{n}" for n in searched))


def test_names_stay_text_in_the_terminal_and_in_a_browser(finished):
    write_folders(Path("<b>data"), HOSTILE)
    printed = invoke(
        "search", "train", "run/arch.json", "--data", "<b>data", "--steps", 2, "--out", "<i>run"
    ).stdout
    assert "\x1b" not in printed
    report = Path(cli("report", "<i>run")["path"])
    assert not re.search(r"<b>data|<i>run|<img src=x|(src|href)=\"(?!data:)", report.read_text())
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--enable-logging=stderr",
    ]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').resolve()}",
    ]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for page in (report, Path(cli("report")["path"])):
        command = [chromium, *flags, "--dump-dom", page.resolve().as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert "CONSOLE" not in done.stderr
        assert (html.escape(HOSTILE[0]) if page == report else "Ankle boot") in done.stdout


def test_the_commands_repeat_settings_that_have_no_flag():
    Path("tiny.toml").write_text(TINY_TOML)
    searching = json.dumps({"candidates": 3, "arch_every": 2, "clip_norm": None})
    training = json.dumps({"momentum": 0.5, "nesterov": False, "label_smoothing": 0})
    flags = ["--data", "sample", "--macs", "--space", "tiny.toml", "--batch-size", 16]
    cli("search", "run", *flags, "--steps", 6, "--settings", searching)
    cli("search", "train", "--steps", 4, "--settings", training)
    assert_the_reports_commands_repeat("tiny.toml")
    name = "run/supernet.safetensors"
    assert Path("again", name).read_bytes() == Path(name).read_bytes()


def test_the_stored_command_has_the_settings_files_values_and_no_device():
    write_folders(Path("my pets"), each=20)
    made_up_table(tiny_space(channels=3, classes=2)).save("table.json")
    Path("densenas.toml").write_text("data = 'my pets'\n[run]\nseed = 7\nbalance = true")
    flags = ["--lut", "table.json", "--target-ms", 0.4, "--search-epochs", 2, "--epochs", 2]
    cli("run", *flags, "--no-measure", "--force")
    [command] = commands_in_report()
    assert "--seed 7" in command and "--force" not in command
    assert_the_reports_commands_repeat("my pets", "table.json")

    words = ["--data", "pets", "--host", "me@board.invalid", "--python", "/opt/python"]
    root = click.Context(densenas, info_name="densenas", obj=densenas)
    parsed = densenas.commands["run"].make_context("run", words, root)  # Nothing is contacted.
    assert _as_typed(parsed) == "densenas run --data pets --balance --seed 7"
