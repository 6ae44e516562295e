"""A damaged file is named, and never used."""

from pathlib import Path

import pytest
import torch
from helpers import cli, invoke, refused

from densenas.core import DensenasError
from densenas.search import load_data
from densenas.train.engine.loop import read_checkpoint, save_checkpoint


def zero_out(name, from_end=6000):
    content = bytearray(Path(name).read_bytes())
    content[-from_end : -from_end + 4096] = bytes(4096)
    Path(name).write_bytes(content)


def test_zeroed_weights_are_refused_and_can_be_trained_again(finished):
    zero_out("run/model.safetensors")
    for command in (["search", "eval"], ["export", "onnx"], ["search", "train", "--init", "run"]):
        assert "model.safetensors is damaged" in refused(*command)
    assert "model.safetensors is damaged" in refused("search", "train", "--steps", 150)
    cli("search", "train", "--steps", 2, "--force")
    assert cli("search", "eval")["images"] == len(load_data("sample").test)
    zero_out("run/supernet.safetensors")
    assert "supernet.safetensors is damaged" in refused("search", "derive")


def test_a_zeroed_checkpoint_is_refused():
    save_checkpoint(Path("c.pt"), {"weights": torch.ones(9000)})
    zero_out("c.pt", 20000)
    with pytest.raises(DensenasError, match="damaged"):
        read_checkpoint(Path("c.pt"))


def test_a_cut_or_zeroed_onnx_file_is_named(finished):
    cli("export", "onnx")
    whole = Path("run/model.onnx").read_bytes()
    for length in (0, 2, 100, len(whole) // 2):
        Path("run/model.onnx").write_bytes(whole[:length])
        assert "is truncated, damaged or not ONNX" in refused(
            "latency", "measure", "run/model.onnx"
        )
    assert "is damaged or was edited" in refused("export", "onnx")
    at = whole.index(b"weight", len(whole) // 2) + 20
    Path("run/model.onnx").write_bytes(whole[:at] + b"\1" + whole[at + 1 :])
    assert "damaged" in invoke("latency", "measure", "run/model.onnx").stderr


@pytest.mark.parametrize("name", ["densenas.toml", "space.toml"])
def test_deeply_nested_toml_is_refused(name):
    Path(name).write_text("ops = " + "[" * 5000 + "]" * 5000)
    assert "nested too deeply" in refused("space", "show", "space.toml")
