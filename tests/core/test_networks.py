import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ALL_OPS, tiny_space
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from densenas.core import Architecture, DensenasError, Model, load_architecture, load_model
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.networks.convolution import convolve
from densenas.core.networks.folding import folded_weights
from densenas.core.networks.probes import probe_images, random_network
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.export.interface import Interface
from densenas.export.parity import check_parity


def random_architecture(seed):
    rng = np.random.default_rng(seed)
    size, tail = rng.integers(9, 30, 2).tolist(), [None, 24][seed % 2]
    encoding = Encoding(tiny_space(ops=ALL_OPS, input_size=size, channels=3, tail_width=tail))
    return encoding.architecture(Distribution(encoding).sample(rng))


def runner(graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return lambda images: session.run(None, {"images": images})


@pytest.mark.parametrize("seed", range(12))
def test_counts_and_onnx_agree_with_torch(seed):
    architecture = random_architecture(seed)
    network, images = random_network(architecture, seed), probe_images(architecture, 5, seed + 1)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        expected = network(images).numpy()
    assert counter.get_total_flops() == 2 * 5 * architecture.macs
    assert sum(p.numel() for p in network.parameters()) == architecture.params
    graph = build_graph(architecture.whole, folded_weights(network), None)
    onnx.checker.check_model(graph, full_check=True)
    assert graph.opset_import[0].version == 17
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    assert expected.std(0).mean() > 1e-2
    np.testing.assert_allclose(runner(graph)(images.numpy())[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", [0, 1, 2, "densenas-a"])
def test_parity_fails_when_one_early_weight_is_corrupted(name):
    architecture = random_architecture(name) if isinstance(name, int) else load_architecture(name)
    network = random_network(architecture)
    graph = build_graph(architecture.whole, folded_weights(network), 4)
    assert check_parity(architecture, network, Interface(), runner(graph), 4, "fp32") < 1e-4
    first = graph.graph.initializer[0]
    weights = onnx.numpy_helper.to_array(first).copy()
    weights.flat[4] += weights.std()
    first.CopyFrom(onnx.numpy_helper.from_array(weights, first.name))
    with pytest.raises(DensenasError, match="differs from torch"):
        check_parity(architecture, network, Interface(), runner(graph), 4, "fp32")


@pytest.mark.parametrize("kernel", [5, 7, 9])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (4, 7), (10, 6)])
def test_the_quick_depthwise_gradient_is_torchs(kernel, stride, size):
    torch.manual_seed(0)
    x = torch.randn(3, 6, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(6, 1, kernel, kernel, requires_grad=True)
    ours = convolve(x, weight, None, stride, 6)
    theirs = functional.conv2d(x, weight, None, stride, kernel // 2, 1, 6)
    grads = [torch.autograd.grad(y.sin().sum(), [x, weight]) for y in (ours, theirs)]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def random_model(architecture):
    settings = Preprocessing(input_size=architecture.input_size, mean=(0.5,) * 3, std=(0.2,) * 3)
    names = tuple(f"é <{number}>" for number in range(architecture.classes))
    return Model(architecture, names, settings, random_network(architecture))


def test_a_saved_model_gives_the_same_logits():
    model = random_model(random_architecture(3))
    model.save("m.safetensors")
    again, images = load_model("m.safetensors"), probe_images(model.architecture, 3, 0)
    assert torch.equal(again.network(images), model.network(images))
    assert (again.class_names, again.preprocessing) == (model.class_names, model.preprocessing)
    Path("m.safetensors").write_bytes(Path("m.safetensors").read_bytes()[:-9])
    with pytest.raises(DensenasError, match="truncated"):
        load_model("m.safetensors")


def test_the_backbone_gives_each_stride_at_any_size():
    model = random_model(load_architecture("densenas-a").replace(input_size=64))
    backbone, images = model.backbone(), torch.randn(1, 3, 96, 64)
    maps = backbone(images)
    assert backbone.channels == {2: 16, 4: 24, 8: 48, 16: 128, 32: 384}
    assert {s: m.shape[1:] for s, m in maps.items()} == {
        s: (c, 96 // s, 64 // s) for s, c in backbone.channels.items()
    }
    assert torch.equal(model.network[-2:](maps[32]), model.network(images))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "truncated"),
        (lambda text: json.dumps({**json.loads(text), "version": 2}), "Upgrade densenas"),
        (
            lambda text: text.replace("densenas-architecture", "densenas-table"),
            "but a densenas-table",
        ),
        (lambda text: text.replace('"stride": 2', '"stride": 3'), "stride"),
    ],
)
def test_a_damaged_architecture_is_named(damage, message):
    Path("arch.json").write_text(damage(load_architecture("densenas-a").to_bytes().decode()))
    with pytest.raises(DensenasError, match=message):
        Architecture.load("arch.json")


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(8, 8, 2), (8, 16, 8), (8, 4, 4)])
def test_a_grouped_convolution_is_not_taken_for_a_depthwise_one(inputs, outputs, groups):
    x = torch.randn(2, inputs, 9, 9, requires_grad=True)
    weight = torch.randn(outputs, inputs // groups, 5, 5, requires_grad=True)
    ours, theirs = (
        convolve(x, weight, None, 1, groups),
        torch.conv2d(x, weight, None, 1, 2, 1, groups),
    )
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y.square().sum(), [x, weight])] for y in (ours, theirs))
    )
