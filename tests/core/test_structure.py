"""What must work without torch, op names, tied channels, and where the cache lies."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ALL_OPS, TINY_TOML, cli, made_up_table, small_parent, tiny_space, write_folders

from densenas import pipeline
from densenas.core.ops.channels import tied_channels
from densenas.core.ops.layers import Layer
from densenas.core.ops.names import parse_op
from densenas.core.storage.files import cache_folder
from densenas.export import export
from densenas.latency.tables.table import Table
from densenas.search import SearchSettings, TrainSettings

WITHOUT_TORCH = """
import sys
from densenas.cli.main import densenas
for line in sys.argv[1:]:
    densenas(line.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""


def test_tables_spaces_and_onnx_files_need_no_torch():
    Path("tiny.toml").write_text(TINY_TOML)
    write_folders(Path("pets"), size=(12, 12))
    (network := tiny_space(channels=3).architecture([(2, ["mbconv_k5_t2"])])).save("arch.json")
    export("onnx", network, "m.onnx", measure=False)
    lines = [
        "latency build-lut --space tiny.toml --data pets --max-seconds 0.1",
        *("latency show", "latency predict arch.json", "latency measure m.onnx --max-seconds 0.1"),
        *(f"space show {small_parent()}", "arch show densenas-a", "data check pets"),
    ]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *lines], text=True)
    assert all(word in printed for word in ("Range", "Predicted", "Measured", "Leads to", "Total"))


@pytest.mark.parametrize("name", [*ALL_OPS, "uib_a0_k0_e8_relu", "tail", "tail_e96_norm_relu"])
def test_an_ops_name_comes_back_from_its_record(name):
    assert str(parse_op(name)) == name


def test_tied_channels_by_hand():
    layers = [Layer("conv_k3", 3, 8), Layer("ir_k3_e16_se4_relu", 8, 8), Layer("conv_k1", 8, 4)]
    assert [(tied.writers, [*tied.readers]) for tied in tied_channels(layers)] == [
        ([], ["0.conv"]),
        (["1.expand", "1.depthwise", "1.se_expand"], ["1.se_reduce", "1.project"]),
        (["1.se_reduce"], ["1.se_expand"]),
        (["1.project", "0.conv"], ["1.expand", "2.conv"]),
        (["2.conv"], []),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the usual place is Linux's")
def test_the_cache_is_in_the_usual_place_unless_there_is_one_already(monkeypatch, tmp_path):
    monkeypatch.delenv("DENSENAS_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/densenas"
    (tmp_path / ".cache/densenas").mkdir(parents=True)
    assert cache_folder() == tmp_path / ".cache/densenas"


def test_python_gives_the_result_of_the_command():
    write_folders(Path("pets"), each=20)
    made_up_table(tiny_space(channels=3, classes=2)).save("t.json")
    flags = ["--target-ms", 0.4, "--lut", "t.json", "--search-epochs", 2, "--epochs", 2]
    printed = cli("run", "--data", "pets", *flags)
    recipes = {
        "search_settings": SearchSettings(epochs=2),
        "train_settings": TrainSettings(epochs=2),
    }
    result = pipeline.run("pets", target_ms=0.4, out="b", table=Table.load("t.json"), **recipes)
    assert result.export.sha256 == printed["export"]["sha256"]
