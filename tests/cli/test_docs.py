"""Every command and Python example in the manual, at a tiny size."""

import importlib
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from box_sets import scenes, write_yolo
from helpers import (
    AUTHORS,
    ROOT,
    TINY_TOML,
    brightness_data,
    cli,
    small_parent,
    tiny_space,
    write_folders,
)
from PIL import Image

from densenas.cli.main import densenas
from densenas.core import load_model
from densenas.core.sources.spaces import PARENTS
from densenas.core.spaces import dense
from densenas.data.readers.named import NAMED
from densenas.export import export
from densenas.latency.pace import PacedTimer
from densenas.latency.timer import Timer
from densenas.search import method as contenders
from densenas.search.select.cost_model import CostModel
from densenas.train.engine.recipe import Recipe

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def tiny(monkeypatch, request):
    """Tiny spaces and data, two steps a schedule, and any target."""
    page = request.node.callspec.params["page"].stem
    Path("presets").mkdir()
    for name in dense.preset_names():
        Path("presets", f"{name}.toml").write_text(TINY_TOML)
    shutil.copy(dense._PRESETS / "boxes.toml", "presets")
    if page != "imagenet":
        monkeypatch.setattr(dense, "_PRESETS", Path("presets"))
    for name in ("photos", "other-photos"):
        write_folders(Path(name), size=(70, 80) if page == "walkthrough" else (14, 12))
    if page == "detection":
        write_yolo("labelled", scenes(30))
        Image.open("labelled/train/images/shot001.png").save("photo.jpg")
        monkeypatch.setattr("densenas.core.spaces.parent._NECKS", ((1, 0), (0.25, 1)))
    for name in ("sample", "fashion-mnist"):
        monkeypatch.setitem(NAMED, name, lambda: brightness_data(60))
    monkeypatch.setattr(Recipe, "total_steps", lambda *_: 2)
    for timer in (Timer, PacedTimer):
        monkeypatch.setattr(timer, "default_budget_s", lambda *_: 0.1)
    monkeypatch.setattr("densenas.latency.timing.runtime.Runtime.pause", lambda *_: None)
    monkeypatch.setattr(contenders, "_MEASURE_SECONDS", 0.01)
    monkeypatch.setattr(CostModel, "check_target", lambda *_: None)
    # A narrow network stands in for the hub's, as a folder of that name.
    Path("timm").mkdir()
    Path(small_parent()).rename(PARENTS[0])
    monkeypatch.setattr("densenas.pipeline.planning.PARENTS", PARENTS[:1])
    monkeypatch.setattr("densenas.search.prune.outlines._SIDES_PX", (32,))
    export("onnx", tiny_space().architecture([]), "current.onnx")


def run_line(line):
    words = shlex.split(line, comments=True)
    elsewhere = words[:1] == ["torchrun"] or {"--gpu", "trt", "--host", "--python"} & set(words)
    elsewhere = elsewhere or {"--teacher", "--pick", "--unlabelled", "labels"} & set(words)
    if "densenas" in words:
        words = words[words.index("densenas") + 1 :]
    elif words[:1] not in (["latency"], ["search"]):
        return
    if elsewhere:
        # These need a card, a device, several ranks or a labeller, so only their flags are checked.
        command = densenas
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("it", words, obj=densenas)
        if command.name == "build-lut" and not Path("lut.json").exists():
            cli("latency", "build-lut")
    else:
        cli(*words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run_and_the_links_lead_somewhere(page, tiny):
    text, names = page.read_text(), {}
    for link, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]
    if page.stem == "imagenet":
        if not AUTHORS.exists():
            pytest.skip("the authors' files are absent")
        shutil.copy(AUTHORS / "lat_list_densenas_mbv2_xp32", ".")
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if kind == "python":
            exec(code, names)
        elif kind == "toml":
            Path("densenas.toml").write_text(code)
            assert cli("data", "check", *["photos"] * ("photos" not in code))["classes"] == 2
        elif kind == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)
    if page.stem == "walkthrough":
        assert load_model("run").parent


@pytest.mark.parametrize("package", ["latency", "search"])
def test_settings_are_documented(package):
    module = importlib.import_module(f"densenas.{package}")
    for name in module.__all__:
        item = getattr(module, name)
        if name.endswith("Settings"):
            source = "".join(
                inspect.getsource(c) for c in item.__mro__ if "densenas" in c.__module__
            )
            for field in item.model_fields:
                assert re.search(rf'^    {field}: .*\n    """', source, re.M), field
