"""`latency measure` for someone who never searches."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, invoke, refused, tiny_space
from onnx import helper, numpy_helper

from densenas.export import export
from densenas.latency.backends.formats import sized_dims
from densenas.latency.timing.nodes import NodeTime, layer_numbers, medians

MEASURE = "latency", "measure"


def write_detector(path, dims=("batch", "channels", "height", "width"), width=64):
    """Two outputs, a second input, suppression of boxes, and one convolution that is by far
    slowest.
    """
    rng, make = np.random.default_rng(0), helper.make_node
    constants = {
        "thin": rng.normal(size=(width, 3, 1, 1)).astype(np.float32),
        "wide": rng.normal(size=(width, width, 5, 5)).astype(np.float32),
        "last": rng.normal(size=(5, width, 1, 1)).astype(np.float32),
        "shape": np.array([1, 5, -1]),
        "parts": np.array([4, 1]),
        "most": np.array([10]),
    }
    nodes = [
        make("Conv", ["image", "thin"], ["stem"], "stem"),
        make("Conv", ["stem", "wide"], ["heavy"], "heavy", pads=[2] * 4),
        make("MaxPool", ["heavy"], ["small"], "small", kernel_shape=[2, 2], strides=[8, 8]),
        make("Conv", ["small", "last"], ["head"], "head"),
        make("Reshape", ["head", "shape"], ["rows"], "rows"),
        make("Split", ["rows", "parts"], ["corners", "scores"], "split", axis=1),
        make("Transpose", ["corners"], ["boxes"], "boxes", perm=[0, 2, 1]),
        make("NonMaxSuppression", ["boxes", "scores", "most", "iou"], ["kept"], "nms"),
    ]
    kinds, declare = onnx.TensorProto, helper.make_tensor_value_info
    inputs = [declare("iou", kinds.FLOAT, [1]), declare("image", kinds.FLOAT, dims)]
    outputs = [declare("kept", kinds.INT64, None), declare("boxes", kinds.FLOAT, None)]
    weights = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "detector", inputs, outputs, weights)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_detector_of_any_size_shows_its_slowest_node(backend):
    pytest.importorskip(backend)
    write_detector("detector.onnx")
    command = *MEASURE, "detector.onnx", "--backend", backend
    assert "Give --input-size" in refused(*command)
    found = cli(*command, "--input-size", "32x48", "--layers")
    slowest = max(found["layers"], key=lambda one: one["share"])
    assert (
        "heavy" in slowest["layer"] and slowest["op"].startswith("Conv") and slowest["share"] > 0.5
    )
    assert sum(one["measured_ms"] for one in found["layers"]) == pytest.approx(found["measured_ms"])
    assert found["paced_ms"] > 0 and found["predicted_ms"] is None


def test_a_size_that_the_graph_cannot_take_is_named():
    write_detector("detector.onnx")
    model = onnx.load("detector.onnx")
    model.graph.initializer[3].CopyFrom(numpy_helper.from_array(np.array([1, 5, 16]), "shape"))
    onnx.save(model, "detector.onnx")
    assert "By op" in invoke(*MEASURE, "detector.onnx", "--input-size", 32, "--layers").stdout
    assert "--input-size" in refused(*MEASURE, "detector.onnx", "--input-size", 48)


def test_files_of_two_runtimes_are_timed_together_and_compared_with_the_first():
    pytest.importorskip("ai_edge_litert")
    write_detector("fixed.onnx", (1, 3, 16, 16))
    write_detector("free.onnx")
    export("litert", tiny_space().architecture([]), "tiny.tflite", measure=False)
    command = *MEASURE, "fixed.onnx", "free.onnx", "tiny.tflite", "--input-size", 48
    fixed, free, tiny = cli(*command, "--max-seconds", 0.3)["models"]
    assert fixed["ratio"] == fixed["paced_ratio"] == 1 and tiny["ratio"] < 0.5
    assert 4 < free["ratio"] < 20  # It has nine times the pixels.
    assert [one["conditions"]["backend"] for one in (free, tiny)] == ["onnxruntime", "litert"]
    assert "The verdicts are for calls back to back" in invoke(*command, "--target-ms", 1).stdout
    assert "--backend litert" in refused(*MEASURE, "tiny.tflite", "--backend", "onnxruntime")


def test_a_tflite_file_of_any_size_is_timed_at_the_given_one():
    pytest.importorskip("ai_edge_litert")
    from densenas.latency.backends.litert.tflite.file import TfliteFile

    file, dims = TfliteFile(), (1, -1, -1, 3)
    source, middle, result = (file.tensor(name, dims, "float32") for name in "abc")
    file.operator("LOGISTIC", [source], middle)
    file.operator("HARD_SWISH", [middle], result)
    Path("free.tflite").write_bytes(
        file.to_bytes(source, [result], {}).replace(b"densenas", b"somebody")
    )
    assert "Give --input-size" in refused(*MEASURE, "free.tflite")
    small, large = (cli(*MEASURE, "free.tflite", "--input-size", n, "--layers") for n in (16, 400))
    assert large["measured_ms"] > 10 * small["measured_ms"]
    assert [one["op"] for one in large["layers"]] == ["LOGISTIC", "HARD_SWISH"]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "litert", "torch"])
def test_every_runtime_finds_the_slow_layer_of_our_network(backend):
    pytest.importorskip({"litert": "ai_edge_litert"}.get(backend, backend))
    ops = ["mbconv_k3_t1", "mbconv_k3_t1", "mbconv_k7_t8", "mbconv_k3_t1"]
    network = tiny_space(input_size=64).architecture([])
    network.replace(blocks=[{"width": 24, "stride": 1, "ops": ops}]).save("arch.json")
    layers = cli(*MEASURE, "arch.json", "--layers", "--backend", backend)["layers"]
    assert len(layers) == 7 and np.argmax([one["share"] for one in layers]) == 3
    assert "mbconv_k7_t8" in layers[3]["layer"] and layers[3]["share"] > 0.5


def test_a_run_and_its_file_show_predicted_beside_measured_for_each_layer(finished):
    exported = cli("export", "onnx", "run")
    assert exported["paced_ms"] > 0
    predicted = cli("latency", "predict", "run")
    for source in ("run", exported["path"]):
        layers = cli(*MEASURE, source, "--layers")["layers"]
        assert [one["layer"] for one in layers] == [p["layer"] for p in predicted["layers"]][
            : len(layers)
        ]
        assert sum(one["predicted_ms"] for one in layers) == pytest.approx(
            predicted["predicted_ms"]
        )
    assert "Predicted" in invoke(*MEASURE, "run", "--layers").stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("dims", "sized"),
    [
        ([0, 0, 0, 0], [0, 3, 8, 9]),
        ([1, 0, 0, 3], [1, 8, 9, 3]),
        ([1, 1, 0, 0], [1, 1, 8, 9]),
        ([3, 0, 0], [3, 8, 9]),
        ([1, 3, 8, 9], [1, 3, 8, 9]),
        ([1, 3, 224, 0], None),
    ],
)
def test_an_inputs_layout_shows_in_its_shape(dims, sized):
    assert sized_dims(dims, (8, 9)) == sized


def test_nodes_are_added_up_within_a_call_and_known_by_their_layer():
    one, two = NodeTime("a", "Conv", 1.0), NodeTime("b", "Add", 0.5)
    assert medians([[one, two, two], [one._replace(ms=9), two, two], [one]]) == [
        one,
        two._replace(ms=1),
    ]
    names = "12.expand_nchwc", "fused 3.conv", "Reformatting for 7.add", "model.2.conv", "Reorder_3"
    assert [*map(layer_numbers, names)] == [[12], [3], [7], [], []]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_made_up_inputs_are_named_and_never_meet_a_budget(backend):
    pytest.importorskip(backend)
    write_detector("detector.onnx", (1, 3, 16, 16), width=4)
    command = *MEASURE, "detector.onnx", "--backend", backend, "--target-ms", 1000
    found = cli(*command)
    assert found["made_up_inputs"] == ["iou = 0.851"] and found["budget"] == "not confirmed"
    assert "iou = 0.851" in invoke(*command).stderr


def test_check_fails_unless_the_budget_is_met():
    tiny_space().architecture([]).save("arch.json")
    file = cli("export", "onnx", "arch.json", "--target-ms", 1000, "--check")["path"]
    for command in (("export", "onnx", "arch.json"), (*MEASURE, file), (*MEASURE, file, file)):
        assert invoke(*command, "--target-ms", 1000, "--check").exit_code == 0
        assert invoke(*command, "--target-ms", 1e-6).exit_code == 0
        assert "The budget is not met" in refused(*command, "--target-ms", 1e-6, "--check")
    assert "needs a budget" in refused(*MEASURE, file, "--check")
