"""The recipe of docs/gpus.md, with TensorRT's double in another interpreter only. It is no card."""

import re
import shlex
from pathlib import Path

import fake_gpu
import pytest
from helpers import ROOT, TINY_TOML, cli, invoke, write_folders
from simulation import Simulated

from densenas.core import cards
from densenas.core.spaces import dense
from densenas.latency import Table
from densenas.latency.backends import BACKENDS
from densenas.latency.backends.torch import TorchBackend
from densenas.latency.timer import Timer
from densenas.latency.timing.install_advice import TENSORRT_8_RECIPE, TENSORRT_8_SETTING
from densenas.train.engine import distributed
from densenas.train.engine.recipe import Recipe

PAGE = (ROOT / "docs/gpus.md").read_text()
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE.replace(" \\\n    ", " "), re.S)
PYTHON = "home/trt86/bin/python"


@pytest.fixture
def titan(monkeypatch):
    """This process sees the card, which also draws a desktop."""
    Path("presets").mkdir()
    for name in dense.preset_names():
        Path("presets", f"{name}.toml").write_text(TINY_TOML)
    monkeypatch.setattr(dense, "_PRESETS", Path("presets"))
    monkeypatch.setattr(Recipe, "total_steps", lambda *_: 5)
    monkeypatch.setattr(Timer, "default_budget_s", lambda *_: 0.05)
    monkeypatch.setattr(cards, "_query_cards", lambda: [fake_gpu.TITAN])
    monkeypatch.setattr(distributed, "torch_problem", lambda index: "No kernels.")
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    fake_gpu.write_interpreter(PYTHON, fake_gpu.TITAN, "8.6.1", others_percent=3)


def follow_the_recipe():
    [setting] = [code for kind, code in BLOCKS if kind == "toml"]
    Path("densenas.toml").write_text(setting)


def test_messages_give_the_recipe_of_the_docs():
    assert ("sh", "".join(f"{line}\n" for line in TENSORRT_8_RECIPE)) in BLOCKS
    assert ("toml", f"{TENSORRT_8_SETTING}\n") in BLOCKS


def test_the_three_commands_end_with_an_engine_and_a_verdict(titan):
    follow_the_recipe()
    [commands] = [code.splitlines() for _, code in BLOCKS if "build-lut --gpu 0" in code]
    table, found, engine = (cli(*shlex.split(c.removeprefix("densenas "))) for c in commands[-3:])
    assert table["conditions"]["backend"] == "tensorrt" and not Table.load("lut.json").doubts
    assert engine["path"] == "run/untrained.engine" and not engine["trained"]
    assert Path(engine["path"]).read_bytes().startswith(b"8.6.1")
    assert engine["measured_ms"] == pytest.approx(engine["predicted_ms"], rel=0.05)
    assert engine["budget"] == "met" and found["measured_ms"]


@pytest.mark.parametrize(("others_percent", "is_met"), [(3, True), (40, False)])
def test_a_whole_run_is_met_unless_a_stranger_uses_the_card(titan, others_percent, is_met):
    fake_gpu.write_interpreter(PYTHON, fake_gpu.TITAN, "8.6.1", others_percent)
    flags = ["--data", write_folders(Path("pets")), "--space", "small", "--gpu", 0]
    result = cli("run", *flags, "--python", "~/trt86/bin/python")
    assert result["export"]["path"] == "run/model.engine"
    assert result["measured_ms"] == pytest.approx(result["predicted_ms"], rel=0.05)
    assert (result["budget"] == "met") == is_met
    assert ("another process was using the card" not in Table.load("run/lut.json").doubts) == is_met


def test_a_table_that_falls_back_to_torch_says_so_and_names_the_fix(titan, monkeypatch):
    class TorchOnTheCard(Simulated):
        name, loaded = TorchBackend.name, []

        def __init__(self, settings):
            super().__init__(settings.replace(gpu=None))
            self.settings, self.card = settings, fake_gpu.TITAN

    monkeypatch.setitem(BACKENDS, "torch", TorchOnTheCard)
    said = invoke("latency", "build-lut", "--gpu", 0).stderr
    assert all(line in said for line in (*TENSORRT_8_RECIPE, TENSORRT_8_SETTING))
    assert "timed eager torch" in invoke("latency", "show").stdout
    assert "timed eager torch" in invoke("search", "run", "--no-measure").stderr
    asked_for = invoke("latency", "build-lut", "--gpu", 0, "--backend", "torch", "--force")
    assert asked_for.exit_code == 0 and "TensorRT" not in asked_for.stderr + asked_for.stdout
