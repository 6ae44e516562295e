import html
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import TINY_TOML, cli, invoke, write_folders

from densenas.core import load_space
from densenas.latency.measuring.measurement import Measurement
from densenas.search import SearchSettings, TrainSettings, search, train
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
    for command in html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.S)[1]).splitlines():
        cli(*shlex.split(command.removeprefix("densenas ")))
    assert (
        Path("again/model.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()
    )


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
    searching = SearchSettings(steps=6, batch_size=16, candidates=3, arch_every=2, clip_norm=None)
    search(load_space("tiny.toml"), "sample", searching)
    train("run", settings=TrainSettings(steps=4, momentum=0.5, nesterov=False, label_smoothing=0))
    Path("tiny.toml").unlink()
    page = Path(cli("report")["path"]).read_text()
    for command in html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.S)[1]).splitlines()[:2]:
        cli(*shlex.split(command))
    for name in ("supernet.safetensors", "model.safetensors"):
        assert Path("again", name).read_bytes() == Path("run", name).read_bytes()
