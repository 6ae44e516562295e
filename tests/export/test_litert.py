"""LiteRT's files, against torch, against our INT8 simulation, and in the older runtime."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ALL_OPS,
    ROOT,
    TIMM,
    TINY_TOML,
    checkpoint,
    cli,
    refused,
    tiny_space,
    write_folders,
)

from densenas.core import load_architecture
from densenas.core.networks.folding import folded_weights
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.probes import probe_images, random_network
from densenas.latency import BackendSettings
from densenas.latency.backends.litert import LiteRTBackend

pytest.importorskip("ai_edge_litert")
OLDER = ROOT / ".venv/device/bin/python", ROOT / ".venv/tflite-runtime"


def with_every_op(size):
    blocks = [
        {"width": 8 + 4 * (n // 4), "stride": 1 + (n % 8 == 4), "ops": [op]}
        for n, op in enumerate(ALL_OPS)
    ]
    fixed = [
        {"op": "conv_k3_hswish", "width": 8, "stride": 2},
        {"op": "maxpool", "width": 8, "stride": 2},
    ]
    plain = tiny_space(channels=3).architecture([])
    return plain.replace(input_size=size, fixed=fixed, blocks=blocks, tail_op="tail_e24_hswish")


def error_of(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2)) / (expected - expected.mean(0)).std()


def written(architecture, precision, floats=()):
    network, images = random_network(architecture), probe_images(architecture, 16, 1)
    weights, int8 = folded_weights(network), None
    if precision == "int8":
        network = Int8Network(architecture, network, "asymmetric")
        network.calibrate([probe_images(architecture, 32, 0)])
        network.floats = frozenset(floats)
        weights, int8 = network.weights, network.quantization
    with torch.no_grad():
        expected = network(images).numpy()
    return (
        LiteRTBackend.FORMAT.write(architecture.whole, weights, 16, int8=int8),
        images.numpy(),
        expected,
    )


@pytest.mark.parametrize("size", [(64, 48), (33, 41), (30, 37)])
@pytest.mark.parametrize(
    ("precision", "floats", "most"),
    [("fp32", (), 1e-4), ("int8", (), 0.35), ("int8", (0, 3, 4), 0.35)],
)
def test_every_op_gives_torchs_answers(size, precision, floats, most):
    graph, images, expected = written(with_every_op(size), precision, floats)
    with LiteRTBackend(BackendSettings(batch_size=16)) as backend:
        assert error_of(backend.load_graph(graph).infer(images), expected) < most


@pytest.mark.parametrize(("precision", "most"), [("fp32", 1e-4), ("int8", 0.35)])
def test_the_file_runs_in_tflite_runtime_2_14(precision, most):
    if not all(path.exists() for path in OLDER):
        pytest.skip("needs the Python 3.8 and the tflite-runtime of `make device`")
    from densenas.latency import measuring_on

    Path("python").write_text(f'#!/bin/sh\nPYTHONPATH={OLDER[1]} exec {OLDER[0]} "$@"')
    Path("python").chmod(0o755)
    graph, images, expected = written(with_every_op((64, 48)), precision)
    with measuring_on(python="./python"), LiteRTBackend(BackendSettings(batch_size=16)) as backend:
        assert backend.conditions.versions == {"litert": "tflite-runtime 2.14.0"}
        assert error_of(backend.load_graph(graph).infer(images), expected) < most


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_parents_stay_inside_xnnpack_and_a_node_outside_it_is_named(caplog, precision):
    with LiteRTBackend(BackendSettings(precision=precision, frame_size=(99, 99))) as backend:
        for name in (name for name, stored in TIMM.items() if "shapes" in stored):
            backend.load_budgeted(load_architecture(checkpoint(name), 64).whole)
        assert "outside XNNPACK" not in caplog.text
        backend.load(with_every_op((64, 64)).whole)
    assert "outside XNNPACK, and so slowly: PADV2." in caplog.text


def test_int8_follows_the_specification():
    from ai_edge_litert.interpreter import Interpreter

    tensors = Interpreter(
        model_content=written(with_every_op((33, 33)), "int8")[0]
    ).get_tensor_details()
    kinds = {
        t["name"].rpartition(".")[2]: t for t in tensors if t["name"].startswith("3.depthwise")
    }
    weight, bias = (kinds[name]["quantization_parameters"] for name in ("weight", "bias"))
    assert (kinds["weight"]["dtype"], kinds["bias"]["dtype"]) == (np.int8, np.int32)
    assert weight["quantized_dimension"] == 3 and not weight["zero_points"].any()
    source = next(t for t in tensors if t["name"] == "3.expand")
    assert bias["scales"] == pytest.approx(weight["scales"] * source["quantization"][0])


def test_a_run_on_a_litert_table_ships_a_tflite_file():
    write_folders(Path("pets"), each=30)
    Path("tiny.toml").write_text(TINY_TOML)
    flags = ["run", "--data", "pets", "--space", "tiny.toml", "--max-seconds", 0.3, "--epochs", 20]
    result = cli(*flags, "--search-epochs", 1, "--backend", "litert", "--precision", "int8")
    export = result["export"]
    assert (export["path"], export["scored_with"]) == ("run/model.tflite", "litert")
    assert result["exported_top1"] == result["top1"] == 100 and export["comparable"]
    assert b'["cat", "dog"]' in Path(export["path"]).read_bytes()
    assert "ai_edge_litert" in Path("run/report.html").read_text()
    assert cli("latency", "measure", "run")["comparable"]
    assert cli("export", "onnx")["conditions"]["backend"] == "onnxruntime"
    assert "runs no LiteRT files" in refused("export", "litert", "--backend", "openvino")
    Path("cut.tflite").write_bytes(Path(export["path"]).read_bytes()[:900])
    assert "truncated" in refused("latency", "measure", "cut.tflite", "--backend", "litert")
