"""Real GPU libraries with no card: TensorRT-RTX builds engines, and onnxruntime-gpu must refuse."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import ALL_OPS, ROOT, tiny_space

from densenas.core import DensenasError, load_architecture
from densenas.core.cards import list_cards
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.graphs.quantization import Quantization
from densenas.core.graphs.weights import timing_weights
from densenas.latency import BackendSettings
from densenas.latency.backends.tensorrt.engines import Engines
from densenas.latency.tables.op_harness import Framed

EVERY_OP = tiny_space(input_size=32).architecture(
    [(1, ALL_OPS), (2, ["basic_block"]), (3, ["bottle_neck"])]
)
ORT_GPU = ROOT / ".venv" / "onnxruntime-gpu"


class ForNamedCard(Engines):
    """With no card to look at, TensorRT-RTX must be told what to build for."""

    def configure(self, builder, network, batch_range):
        config = super().configure(builder, network, batch_range)
        config.num_compute_capabilities = 1
        config.set_compute_capability(self.trt.ComputeCapability.SM86, 0)
        self.types = {
            network.get_layer(index).get_output(0).dtype.name
            for index in range(network.num_layers)
            if network.get_layer(index).type.name == "CONVOLUTION"
        }
        return config


def engines(**settings):
    pytest.importorskip("tensorrt_rtx_libs")
    trt = pytest.importorskip("tensorrt_rtx_bindings")
    return ForNamedCard(trt, BackendSettings(**settings), Path("timings"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("batch_range", [None, (1, 8)])
@pytest.mark.parametrize("network", [EVERY_OP, load_architecture("densenas-c")], ids=["ops", "c"])
def test_real_engines_build(network, batch_range, precision):
    builder = engines(precision=precision, batch_size=2)
    graph = build_graph(
        network.shipped, timing_weights, None if batch_range else 2, half=precision == "fp16"
    )
    engine = builder.build(graph.SerializeToString(), batch_range)
    assert builder.types == {"HALF" if precision == "fp16" else "FLOAT"}
    assert len(engine) > network.params


@pytest.mark.parametrize("floats", [(), (0, 3)])
def test_the_real_parser_and_builder_take_int8(floats):
    signed = Quantization("signed-inputs", floats=frozenset(floats))
    graph = build_graph(EVERY_OP.shipped, timing_weights, 1, int8=signed)
    assert engines(precision="int8").build(graph.SerializeToString())


@pytest.mark.parametrize(("precision", "batch_range"), [("fp16", (1, 8)), ("int8", None)])
def test_a_detector_builds_with_its_picking_of_boxes(precision, batch_range):
    space = tiny_space(input_size=(30, 44)).for_boxes(2)
    network = space.architecture([(1, ["mbconv_k3_t1"]), (2, ["mbconv_k5_t2"])]).shipped
    how = {"int8": Quantization("signed-inputs")} if precision == "int8" else {"half": True}
    graph = build_graph(network, timing_weights, None if batch_range else 1, **how)
    assert engines(precision=precision).build(graph.SerializeToString(), batch_range)


def test_the_graphs_of_a_table_build():
    builder, parts = engines(), EVERY_OP.segments
    for part in (parts[0], parts[2], *parts[-2:]):
        graph = Framed.of(part, EVERY_OP.input_shape).graph
        onnx.save(build_graph(graph, timing_weights, 1), "m.onnx")
        assert builder.build(Path("m.onnx"))


def test_failures_carry_tensorrts_log():
    builder = engines()
    graph = build_graph(EVERY_OP.shipped, timing_weights, 1)
    graph.graph.node[1].op_type = "NoSuchOp"
    with pytest.raises(DensenasError, match=r"could not read the graph.*NoSuchOp"):
        builder.build(graph.SerializeToString())
    with pytest.raises(DensenasError, match=r"could not load the engine. Its log: [^(].*--force"):
        builder.load(b"not an engine")

    class NoProfile(ForNamedCard):
        def configure(self, builder, network, batch_range):
            return builder.create_builder_config()

    dynamic = build_graph(EVERY_OP.shipped, timing_weights, None).SerializeToString()
    with pytest.raises(DensenasError, match=r"could not build the engine. Its log: [^(]"):
        NoProfile(builder.trt, builder.settings, Path("timings")).build(dynamic)


# The card and its stream are doubles, so that the real provider is reached.
PAST_THE_DRIVER = """
import sys, fake_gpu, onnxruntime
from densenas.core import cards
assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()
cards._query_cards = lambda: [cards.Card(0, "RTX 5090", (12, 0), "CUDA 13.0", "")]
sys.modules["pycuda.driver"] = fake_gpu.pycuda_driver(fake_gpu.Device())
from densenas.cli.main import densenas
densenas()
"""


@pytest.mark.skipif(
    not ORT_GPU.exists() or bool(list_cards()), reason="needs onnxruntime-gpu, and no card"
)
@pytest.mark.parametrize(
    ("start", "message"),
    [(["-m", "densenas"], "No NVIDIA driver"), (["-c", PAST_THE_DRIVER], "onnxruntime-gpu")],
)
def test_onnxruntime_gpu_never_times_the_cpu_instead(start, message):
    environment = {**os.environ, "PYTHONPATH": f"{ORT_GPU}{os.pathsep}{ROOT / 'tests'}"}
    arguments = [
        "latency",
        "build-lut",
        "--gpu",
        "0",
        "--backend",
        "onnxruntime",
        "--space",
        "small",
        "--json",
    ]
    done = subprocess.run(
        [sys.executable, *start, *arguments], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr.partition("Error: ")[2]
    assert "Traceback" not in done.stderr
    assert not Path("lut.json").exists()
