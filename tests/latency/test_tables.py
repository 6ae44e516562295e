"""The `latency` commands, on the real CPU backends."""

import csv
import json
from pathlib import Path

import onnx
import pytest
from helpers import ALL_OPS, cli, made_up_table, refused, tiny_space
from onnx import helper

from densenas.core import write_space
from densenas.core.cards import list_cards
from densenas.core.storage.files import exclusive
from densenas.latency import Table
from densenas.latency.timing.machine import cpu_name


def test_predict_measure_validate_and_show(finished):
    predicted = cli("latency", "predict", "run")
    assert sum(layer["ms"] for layer in predicted["layers"]) == pytest.approx(
        predicted["predicted_ms"]
    )
    assert predicted["interval_ms"][0] < predicted["predicted_ms"] < predicted["interval_ms"][1]
    measured = cli("latency", "measure", "run")
    assert measured["predicted_ms"] == predicted["predicted_ms"]
    assert 0 < measured["median_ms"] <= measured["p90_ms"]
    assert json.loads(Path("run/measurement.json").read_text()) == measured
    scored = cli("latency", "validate", "--nets", 5, "--max-seconds", 0.2)
    assert len(scored["points"]) == 5
    assert Path(scored["plot"]).read_bytes().startswith(b"\x89PNG")
    shown = cli("latency", "show", "lut.json", "--csv", "lut.csv")
    assert len(list(csv.DictReader(Path("lut.csv").read_text().splitlines()))) == shown["entries"]
    assert cli("space", "show", "tiny.toml")["range_ms"] == shown["range_ms"]


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_every_op_goes_from_table_through_search_to_export(backend):
    blocks = [
        {"width": 8, "reduction": 2, "stacking": 1},
        {"width": 12, "reduction": 4, "stacking": 0},
    ]
    write_space(
        tiny_space(ops=ALL_OPS, blocks=blocks, input_size=(10, 14), tail_width=None), "s.toml"
    )
    cli("latency", "build-lut", "--space", "s.toml", "--backend", backend, "--max-seconds", 0.2)
    found = cli("search", "run", "--steps", 20, "--no-measure", "--margin", 0)
    exported = cli("export", "onnx")
    assert exported["predicted_ms"] == pytest.approx(found["predicted_ms"])
    assert exported["conditions"]["backend"] == backend


def test_other_conditions_are_named_and_never_mixed(finished):
    before = Path("lut.json").read_bytes()
    message = refused(
        "latency", "build-lut", "--space", "tiny.toml", "--batch-size", 2, "--threads", 2
    )
    assert "batch_size was 1, now 2" in message
    assert "threads was 1, now 2" in message
    assert Path("lut.json").read_bytes() == before
    measured = cli("latency", "measure", "run", "--backend", "torch")
    assert not measured["comparable"]
    assert measured["error_percent"] is None
    assert "backend was onnxruntime, now torch" in measured["differences"]


def test_diff_by_hand():
    old, new = tiny_space(), tiny_space(ops=["mbconv_k3_t1", "conv_k3"])
    made_up_table(old, lambda part: 1.0).save("a.json")
    made_up_table(new, lambda part: 1.5 if part == new.fixed_segment else 1.0).save("b.json")
    diff = cli("latency", "diff", "a.json", "b.json")
    assert (diff["entries"][0]["key"], diff["entries"][0]["change_percent"]) == (
        new.fixed_segment.key,
        50,
    )
    assert all("k5" in key for key in diff["removed"])
    assert len(diff["added"]) == len(diff["removed"]) > 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"ms": -1.0}, "greater than or equal to 0"),
        ({"ms": float("inf")}, "finite"),
        ({"ms": None}, "valid number"),
        ({"ms": 0.123}, "was edited"),
        (None, "was edited"),
    ],
)
def test_an_edited_table_is_refused(entry, message):
    stored = made_up_table(tiny_space()).to_dict()
    key, values = stored["entries"].popitem()
    if entry:
        stored["entries"][key] = values | entry
    Path("lut.json").write_text(json.dumps(stored))
    assert message in refused("latency", "show", "lut.json")


def test_a_reformatted_table_is_the_same_table():
    table = made_up_table(tiny_space())
    text = json.dumps(table.to_dict(), indent=4, sort_keys=True).replace("\n", "\r\n")
    Path("lut.json").write_bytes(text.encode("utf-8-sig"))
    assert Table.load("lut.json").content_hash == table.content_hash


def test_a_network_that_the_table_cannot_price():
    space = tiny_space()
    made_up_table(space).save("lut.json")
    space.architecture([(2, ["fused_k3_t2"])]).save("arch.json")
    assert "no entry for 'fused_k3_t2 8>12/2" in refused("latency", "predict", "arch.json")
    assert "--input-size 224x224" in refused("latency", "predict", "densenas-a")


def test_two_builds_cannot_write_one_file():
    with exclusive(Path("lut.json")):
        assert "Another process" in refused("latency", "build-lut", "--space", "small")


@pytest.mark.skipif(bool(list_cards()), reason="there is a GPU")
def test_asking_for_a_missing_gpu_writes_nothing():
    assert "NVIDIA driver" in refused("latency", "build-lut", "--gpu", 0)
    assert "needs a GPU" in refused("latency", "build-lut", "--precision", "fp16")
    assert not Path("lut.json").exists()


def test_any_onnx_file_can_be_timed():
    def save(*dims):
        x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, dims) for n in "xy")
        graph = helper.make_graph([helper.make_node("Tanh", ["x"], ["y"])], "g", [x], [y])
        opset = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opset), "m.onnx")

    save("n", 3, 64, 64)
    result = cli("latency", "measure", "m.onnx", "--batch-size", 2)
    assert (result["predicted_ms"], result["batch_size"]) == (None, 2)
    assert result["measured_ms"] > 0
    save(1, 3, "h", "w")
    assert "fixed image size" in refused("latency", "measure", "m.onnx")
    Path("m.onnx").write_text("not a model")
    assert "truncated, damaged or not ONNX" in refused("latency", "measure", "m.onnx")


def test_two_generations_under_one_name_are_two_devices(tmp_path):
    def named(text):
        (tmp_path / "cpuinfo").write_text(text)
        return cpu_name(tmp_path / "cpuinfo")

    virtual = "cpu family\t: {}\nmodel\t\t: 1\nmodel name\t: AMD  EPYC\n\n"
    assert named(2 * virtual.format(25)) == "AMD EPYC (family 25, model 1)"
    assert named(virtual.format(26)) == "AMD EPYC (family 26, model 1)"
    assert named("CPU part\t: 0xd42\n\nCPU part\t: 0xd05\n") == "0xd42"
