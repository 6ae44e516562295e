"""INT8 and OpenVINO, against the runtimes themselves."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import (
    ALL_OPS,
    TINY_TOML,
    cli,
    invoke,
    made_up_table,
    refused,
    small_parent,
    tiny_space,
    write_folders,
)

from densenas.core import load_architecture, load_model, load_space
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.graphs.quantization import Quantization, grid_for
from densenas.core.graphs.weights import timing_weights
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.probes import probe_images, random_network
from densenas.core.ops.layers import Layer, Segment, place
from densenas.core.ops.primitives import Shape
from densenas.data.batches.loader import Loader
from densenas.data.sources import load_data
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.measuring.shipped import ShippedFile
from densenas.latency.tables.op_harness import Framed
from densenas.latency.tables.table import INT8_SPEED_UP
from densenas.latency.timer import Timer
from densenas.latency.timing.machine import sums_overflow
from densenas.train import quantization as quantizing
from densenas.train.engine.distributed import Distributed
from densenas.train.tasks.classification.task import Classification

EVERY_OP = tiny_space(input_size=24).architecture([(1, ALL_OPS), (2, ["basic_block"])])
EVERY_OP = EVERY_OP.replace(fixed=[*EVERY_OP.fixed, {"op": "maxpool", "width": 8, "stride": 2}])


def relative_error(found, expected):
    return float(np.std(found - expected) / np.std(expected - expected.mean(0)))


def test_grids_by_hand():
    assert grid_for((-1, 4.1), "unsigned") == pytest.approx((0.02, 50, 0, 255))
    assert grid_for((0.5, 2.54), "signed") == pytest.approx((0.02, 0, -128, 127))


def test_a_processor_without_vnni_is_known(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    for flags, overflows in (("avx2", True), ("avx2 avx512_vnni", False)):
        Path("cpu").write_text(f"flags: {flags}")
        assert sums_overflow(Path("cpu")) == overflows
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert sums_overflow(Path("cpu"))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_no_sum_of_a_default_file_can_overflow(backend):
    """Without VNNI, two products of a pixel and a weight are added in 16 bits."""
    EVERY_OP.save("net.json")
    flags = "--backend", backend, "--precision", "int8"
    graph = onnx.load(cli("export", "onnx", "net.json", *flags)["path"]).graph
    weights = [t for t in graph.initializer if t.data_type == t.INT8 and len(t.dims) > 1]
    largest = max(int(np.abs(onnx.numpy_helper.to_array(t)).max()) for t in weights)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_only_the_stem_stays_in_floats_in_a_default_file_and_in_what_a_table_times():
    def float_weights(graph):
        constants = {t.name for t in graph.initializer}
        return [n.input[1] for n in graph.node if n.op_type == "Conv" and n.input[1] in constants]

    EVERY_OP.save("net.json")
    done = invoke("export", "onnx", "net.json", "--precision", "int8", "--out", "net.onnx")
    assert float_weights(onnx.load("net.onnx").graph) == ["0.conv.weight"]
    assert "stay in FP32" not in done.stderr
    op = Framed.of(place("basic_block", Shape(16, 8, 8), 16), None).graph
    with BACKENDS["onnxruntime"](BackendSettings(precision="int8")) as backend:
        graphs = (
            onnx.load_from_string(backend._graph(s, False, None)) for s in (EVERY_OP.whole, op)
        )
        assert [float_weights(each.graph) for each in graphs] == [["0.conv.weight"], []]


def test_a_finished_file_keeps_its_form():
    EVERY_OP.save("net.json")
    command = "export", "onnx", "net.json", "--precision", "int8"
    first = cli(*command, "--int8-form", "unsigned-7-bit")
    assert cli(*command)["sha256"] == first["sha256"] != cli(*command, "--force")["sha256"]


@pytest.mark.parametrize("floats", [(), (0, 1, 5, 6, 9, 19)])
@pytest.mark.parametrize(
    "form",
    ["float-stem-7-bit", "unsigned-7-bit", "fused-7-bit", "unsigned", "signed", "signed-inputs"],
)
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_two_runtimes_agree_with_the_simulation_and_nearly_with_floats(backend, form, floats):
    if backend == "openvino" and "7" not in form and sums_overflow():
        pytest.skip("this CPU has no VNNI, and OpenVINO has no exact sums")
    network, images = random_network(EVERY_OP), probe_images(EVERY_OP, 16, 1)
    rounded = Int8Network(EVERY_OP, network, form)
    rounded.calibrate([images])
    rounded.floats |= frozenset(floats)
    graph = build_graph(EVERY_OP.whole, rounded.weights, 16, int8=rounded.quantization)
    onnx.checker.check_model(graph, full_check=True)
    with (
        BACKENDS[backend](BackendSettings(batch_size=16), exact_sums=True) as opened,
        torch.no_grad(),
    ):
        found = opened.load_graph(graph.SerializeToString()).infer(images.numpy())
        assert relative_error(found, rounded(images).numpy()) < 0.2
        assert 1e-3 < relative_error(found, network(images).numpy()) < 0.3
        # Equalising the channels changes nothing by itself.
        rounded.ranges = {}
        torch.testing.assert_close(rounded(images), network(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("op", ["mbconv_k5_t3", "uib_a3_k5_e32_relu", "basic_block"])
def test_a_timed_op_runs_in_integers_from_end_to_end(op):
    segment = Framed.of(place(op, Shape(16, 8, 8), 16), None).graph
    graph = build_graph(segment, timing_weights, 1, int8=Quantization("unsigned"))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession(graph.SerializeToString(), options)
    kinds = [node.op_type for node in onnx.load("fused.onnx").graph.node]
    assert "QLinearConv" in kinds and not {"Conv", "Relu", "Clip", "Add"} & set(kinds)
    assert kinds.count("QuantizeLinear") == kinds.count("DequantizeLinear") == 1


@pytest.mark.parametrize("op", ["ir_k5_e32_hswish", "ir_k3_e32_silu", "mbconv_k3_t3"])
def test_openvino_runs_activations_and_their_gains_inside_integer_convolutions(op):
    segment = Framed.of(place(op, Shape(16, 8, 8), 24), None).graph
    graph = build_graph(segment, timing_weights, 1, int8=Quantization("fused"))
    with open_backend(BackendSettings(backend="openvino")) as opened:
        compiled = opened.load_graph(graph.SerializeToString())._request.get_compiled_model()
    steps = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    steps = [(s["layerType"].astype(str), s["runtimePrecision"].astype(str)) for s in steps]
    assert [precision for kind, precision in steps if kind == "Convolution"] == ["u8"] * 5
    plumbing = ("Convolution", "Const", "Input", "Output", "Reorder", "Reshape")
    assert len([kind for kind, _ in steps if kind not in plumbing]) == 1  # It rounds the images.


@pytest.mark.parametrize("op", ["ir_k3_e24_hswish", "ir_k3_e24_hse8_hswish", "ir_k3_e24_silu"])
def test_gains_give_faint_channels_their_share_of_the_grid(op):
    """MobileNetV3's first channels differ several hundredfold."""
    architecture = tiny_space(input_size=24).architecture([(1, [op])])
    network, images = random_network(architecture), probe_images(architecture, 16, 1)
    with torch.no_grad():
        for tensor in network[1].expand.norm.parameters():
            tensor[0] *= 300
        network[1].depthwise.conv.weight[0] /= 300
        errors = {}
        for form in ("unsigned", "fused"):
            rounded = Int8Network(architecture, network, form)
            rounded.calibrate([images])
            errors[form] = relative_error(rounded(images).numpy(), network(images).numpy())
    assert errors["fused"] < min(0.1, errors["unsigned"] / 3)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_run_in_int8_reports_the_accuracy_of_its_file(backend):
    Path("tiny.toml").write_text(TINY_TOML)
    flags = ["--space", "tiny.toml", "--data", "sample", "--backend", backend, "--max-seconds", 0.3]
    result = cli(
        "run",
        *flags,
        "--precision",
        "int8",
        "--search-epochs",
        1,
        "--epochs",
        1,
        "--no-measure",
        "--margin",
        0,
    )
    assert result["exported_top1"] == pytest.approx(result["top1"], abs=2)
    assert result["export"]["scored_with"] == backend
    content = Path("run/model.onnx").read_bytes()
    assert b"QuantizeLinear" in content
    assert cli("export", "onnx", "--force")["exported_top1"] == result["exported_top1"]
    assert Path("run/model.onnx").read_bytes() == content
    assert "The INT8 file model.onnx gets" in Path("run/report.html").read_text()
    assert cli("latency", "measure", "run/model.onnx")["comparable"]
    floats = cli("export", "onnx", "--precision", "fp32", "--out", "floats.onnx")
    assert floats["exported_top1"] == pytest.approx(result["top1"], abs=0.1)
    assert "no INT8 weights" in refused(
        "latency", "measure", "floats.onnx", "--lut", "run/lut.json"
    )

    table = Table.load("run/lut.json")
    assert table.environment[INT8_SPEED_UP] > 0
    table.replace(environment={INT8_SPEED_UP: 0.8}).save("slow.json")
    said = invoke(
        "search", "run", "--lut", "slow.json", "--steps", 2, "--no-measure", "--out", "b"
    ).stderr
    assert said.index("INT8 is no faster than FP32 here") < said.index("Searching on")


def test_a_layer_that_int8_would_ruin_stays_in_floats():
    tiny_space().architecture([(2, ["ir_k3_e24_hswish"])]).save("net.json")
    trained = cli("search", "train", "net.json", "--data", "sample", "--steps", 120)
    model = load_model("run")
    with torch.no_grad():  # One channel that nothing reads takes the whole grid.
        model.network[1].depthwise.norm.bias[0] = 1e4
        model.network[1].project.conv.weight[:, 0] = 0
    model.save("run/model.safetensors")
    before = cli("search", "eval")["top1"]
    assert before > trained["top1"] / 2
    assert cli("export", "onnx", "--precision", "int8")["exported_top1"] > before - 2.5
    names = {node.name for node in onnx.load("run/model.onnx").graph.node}
    assert "1.depthwise.int8" not in names and any(name.endswith(".int8") for name in names)


def test_a_parent_is_searched_with_relu_and_no_gates_for_int8():
    write_folders(Path("pets"), each=20)
    flags = ["--space", small_parent(), "--input-size", 32, "--max-seconds", 0.1]
    cli("latency", "build-lut", *flags, "--data", "pets", "--precision", "int8")
    short = ["--steps", 3, "--batch-size", 8, "--no-measure"]
    cli("search", "run", "--data", "pets", "--target-ms", 50, *short)
    layers = " ".join(layer.op for layer in load_architecture("run").whole.layers)
    assert "hswish" not in layers and "se" not in layers
    parent = cli("search", "compare", "--randoms", 0, *short)["contenders"][1]
    assert parent["architecture"]["tail_op"].endswith("hswish")


def test_a_parent_keeps_its_activations_and_gates_for_openvino(monkeypatch):
    monkeypatch.setattr("densenas.latency.tables.work._NEW_NETWORKS", (1, 1))
    monkeypatch.setattr("densenas.latency.tables.work._REFERENCE_SHARES", (0.5,))
    space = load_space(small_parent()).at_sizes([32]).replace(whole_layers=True)
    settings = BackendSettings(backend="openvino", precision="int8")
    build_table(space, settings=settings, max_seconds=0.1)
    whole = load_architecture(small_parent(), 32).whole
    assert Table.load("lut.json").space.parent().whole == whole


def test_openvino_returns_no_map_from_a_timed_op_or_its_frames():
    framed = Framed.of(place("ds_k3_relu", Shape(16, 96, 96), 16, 2), None)
    with open_backend(BackendSettings(backend="openvino")) as opened:
        for graph in (framed.graph, *framed.empty_frames):
            assert opened.load(graph).infer(np.ones((1, *graph.input))).shape == (1, 16, 1, 1)


def test_graphs_that_openvino_compiles_together_keep_their_own_times():
    slow, quick = (place("mbconv_k3_t6", Shape(32, size, size), 32) for size in (96, 4))
    with open_backend(BackendSettings(backend="openvino")) as opened:
        timer = Timer(opened)
        timer.time([timer.job(slow), timer.job(quick)], 0.1)
        timings = timer.timings([slow.key, quick.key])
    assert timings[slow.key].ms > 3 * timings[quick.key].ms


def test_what_cannot_run_int8_is_refused():
    flags = ["latency", "measure", "mobilenet-v2-0.35", "--backend"]
    assert "INT8 needs" in refused(*flags, "torch", "--precision", "int8")
    assert "Remove --gpu" in refused(*flags, "openvino", "--gpu", 0)


def test_openvino_computes_in_float32_and_its_telemetry_is_never_loaded():
    script = """
import sys
from densenas.core import load_architecture
from densenas.export import export
from densenas.latency import BackendSettings
network = load_architecture("mobilenet-v2-0.35", 32)
done = export("onnx", network, settings=BackendSettings(backend="openvino"), max_seconds=0.1)
assert done.parity_error < 1e-4 and done.conditions.options["inference_precision_hint"] == "f32"
print([name for name in sys.modules if "telemetry" in name and "openvino" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_onnx_runtime_starts_no_telemetry(tmp_path):
    """With telemetry, it stores an identifier of the device in the home folder."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
    command = [sys.executable, "-m", "densenas", "latency", "measure", "mobilenet-v2-0.35"]
    subprocess.run(
        [*command, "--max-seconds", "0.1"], env=kept | {"HOME": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.rglob("*onnxruntime*"))


def test_measuring_a_run_times_its_int8_file_and_a_comparison_scores_in_int8(monkeypatch):
    Path("tiny.toml").write_text(TINY_TOML)
    flags = ["--space", "tiny.toml", "--data", "sample", "--max-seconds", 0.3, "--margin", 0]
    result = cli("run", *flags, "--precision", "int8", "--search-epochs", 1, "--epochs", 1)
    real, loaded = ShippedFile.load, []
    monkeypatch.setattr(ShippedFile, "load", lambda it, on: loaded.append(it.path) or real(it, on))
    assert cli("latency", "measure", "run")["predicted_ms"] == result["predicted_ms"]
    assert loaded == [Path("run/model.onnx")]

    stored = Path("run/measurement.json").read_bytes()
    Path("run/model.onnx").unlink()
    assert "every layer in INT8" in cli("latency", "measure", "run")["budget_note"]
    assert Path("run/measurement.json").read_bytes() == stored

    # An INT8 network that is always wrong shows which one is scored.
    forward = Int8Network.forward
    monkeypatch.setattr(Int8Network, "forward", lambda *given: -forward(*given))
    monkeypatch.setattr("densenas.train.tasks.Classification.points_lost", lambda *_: 0.0)
    compared = cli("search", "compare", "--randoms", 0, "--epochs", 1, "--no-measure")
    assert compared["contenders"][0]["top1"][0] < 5 < result["top1"]


def test_fine_tuning_in_int8_wins_back_what_rounding_lost(monkeypatch):
    monkeypatch.setattr(quantizing, "_STEPS", 80)
    # So coarse a grid loses enough for the gain to stand clear of noise.
    monkeypatch.setattr("densenas.core.networks.int8.weight_levels", lambda form: 1)
    tiny_space().architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    cli("search", "train", "net.json", "--data", "sample", "--steps", 120)
    model, data = load_model("run"), load_data("sample")
    loaders = [
        Loader(s, model.preprocessing, Distributed.join("cpu")) for s in (data.train, data.test)
    ]
    rounded = Int8Network(model.architecture, model.network, "unsigned")
    rounded.calibrate([next(loaders[0].shuffled(64, 0))[0]])
    monkeypatch.setattr(quantizing, "_RELATIVE_LR", 2e-2)
    before = Classification().points_lost(model.network, rounded, loaders[1])
    quantizing._fine_tune(Classification(), rounded, model.network, loaders[0])
    assert Classification().points_lost(model.network, rounded, loaders[1]) < before / 2 > 1


@pytest.mark.parametrize("op", ["ir_k3_e32_silu", "ir_k3_e32_hswish", "basic_block"])
def test_tensorrts_form_rounds_shortcuts_and_inputs_and_parts_depthwise_from_swish(op):
    segment = Segment(Shape(16, 8, 8), (Layer(op, 16, 16), Layer(op, 16, 24, 2)))
    nodes = build_graph(segment, timing_weights, 1, int8=Quantization("signed-inputs")).graph.node
    made_by = {node.output[0]: node.op_type for node in nodes}
    sources = {
        node.name: (node.op_type, [made_by.get(name) for name in node.input]) for node in nodes
    }
    assert sources["0.sum"] == ("Add", ["Conv", "DequantizeLinear"])
    assert all(made[0] == "DequantizeLinear" for kind, made in sources.values() if kind == "Conv")
    assert sources["0.act"][1][0] == ("Conv" if op == "basic_block" else "DequantizeLinear")


def test_a_table_of_8_bits_gives_a_file_of_7_and_8_bits_are_only_written_if_asked_for():
    tiny_space().architecture([(2, ["basic_block"])]).save("net.json")
    top1 = cli("search", "train", "net.json", "--data", "sample", "--steps", 100)["top1"]
    table = made_up_table(tiny_space())
    int8 = {"backend": "onnxruntime", "precision": "int8", "options": {"int8_form": "unsigned"}}
    table.replace(conditions=table.conditions.replace(**int8)).save("lut.json")
    for flags in ([], ["--batch-size", 2]):
        result = cli("export", "onnx", "--force", *flags)
        assert result["conditions"]["options"]["int8_form"] == "unsigned-7-bit"
        assert result["exported_top1"] == pytest.approx(top1, abs=1.5)
    assert "without VNNI" in invoke("export", "onnx", "--force", "--int8-form", "unsigned").stderr
    assert Path(cli("report")["path"]).read_text().count("x64quantprecision") == 2
    assert cli("export", "onnx")["conditions"]["options"]["int8_form"] == "unsigned"
    message = refused("export", "onnx", "--int8-form", "fused")
    assert "is float-stem-7-bit or unsigned-7-bit or" in message
