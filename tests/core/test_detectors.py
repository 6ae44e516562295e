from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import all_choices, small_parent, tiny_space

from densenas.core import load_space
from densenas.core.graphs.weights import timing_weights
from densenas.core.networks.folding import folded_weights
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.picking import corners_of, logits_of, pick_boxes
from densenas.core.networks.probes import probe_images, random_network
from densenas.core.ops.detector import LOG_SIZE_OFFSET, LOGIT_OFFSET, NMS_OVERLAP
from densenas.core.ops.layers import place
from densenas.core.ops.primitives import Shape
from densenas.core.spaces.encoding import Encoding
from densenas.data.sets.boxes import overlaps
from densenas.export.parity import TOLERANCE, _of_boxes
from densenas.latency import BackendSettings
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.tables.op_harness import Framed
from densenas.latency.timing.machine import is_installed
from densenas.search import SearchSettings
from densenas.search.supernet.blocks import Supernet


def detector(size=(72, 88)):
    """Its maps have odd sides."""
    return (
        load_space(small_parent()).for_boxes(4).adapt(classes=3).parent(size).replace(tail_width=16)
    )


def maps_with(*cells, classes=2):
    """Each has its class, row, column and logit, and then its box's offsets and sides in cells."""
    maps = torch.full((1, classes + 4, 4, 8), -9.0)
    for label, row, column, logit, x, y, *sides in cells:
        maps[0, label, row, column] = logit - LOGIT_OFFSET
        maps[0, classes:, row, column] = torch.tensor([x, y, *(np.log(sides) - LOG_SIZE_OFFSET)])
    return maps


def test_a_peak_gives_the_box_that_was_put_there():
    maps = maps_with((1, 2, 5, 0, 0.5, -0.5, 2, 1), (1, 2, 4, -1, 1.5, -0.5, 2, 1))
    first, second = pick_boxes(maps)[0, :2].tolist()
    assert first == pytest.approx([5 / 8, 1.5 / 4, 7 / 8, 2.5 / 4, 0.5, 1])
    assert second[4] < 1e-5  # The neighbour is no peak, and its box is centred elsewhere.


@pytest.mark.parametrize(("label", "width", "count"), [(0, 1, 2), (0, 4, 1), (1, 4, 2)])
def test_objects_in_neighbouring_cells_are_one_only_if_they_overlap_and_are_alike(
    label, width, count
):
    maps = maps_with((0, 2, 4, 2, 0, 0, width, 2), (label, 2, 5, 1, 0, 0, width, 2))
    assert (pick_boxes(maps)[0, :, 4] > 0.5).sum() == count


@pytest.mark.parametrize("seed", range(5))
def test_a_box_goes_exactly_if_a_surer_one_of_its_class_overlaps_it(seed):
    """Every cell's box is centred in it, so all 96 of them count."""
    maps = torch.rand(1, 6, 6, 8, generator=torch.Generator().manual_seed(seed)) - 0.5
    maps[:, :2] *= 6
    boxes = corners_of(maps).flatten(0, 2).clamp(0, 1).numpy()
    kept = []
    for scores in logits_of(maps).sigmoid()[0].flatten(1).numpy():
        beaten = (overlaps(boxes, boxes) > NMS_OVERLAP) & (scores[:, None] < scores)
        kept += scores[~beaten.any(1)].tolist()
    assert 10 < len(kept) < 90
    found = pick_boxes(maps)[0, :, 4].tolist()
    assert found == pytest.approx(sorted(kept, reverse=True) + [0] * (96 - len(kept)))


def test_a_detectors_counts_are_those_of_its_module():
    network, macs = detector(), []
    module = random_network(network)
    for conv in (one for one in module.modules() if hasattr(one, "conv") and hasattr(one, "norm")):
        conv.register_forward_hook(
            lambda m, _, y: macs.append(m.conv.weight.numel() * y[0, 0].numel())
        )
    assert module(probe_images(network, 1, 0)).shape == (1, 7, 18, 22)
    assert network.macs == network.whole.macs == sum(macs)
    assert network.params == sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("name", ["onnxruntime", "litert", "openvino"])
def test_every_runtime_gives_torchs_boxes(name, precision):
    if not is_installed(BACKENDS[name].LIBRARY):
        pytest.skip(f"{name} is not installed")
    module = random_network(network := detector())
    images, weights, int8 = probe_images(network, 2, 1), folded_weights(module), None
    with open_backend(BackendSettings(backend=name, precision=precision, batch_size=2)) as backend:
        if backend.int8_form:
            (module := Int8Network(network, module, backend.int8_form)).calibrate([images])
            # The layers on both sides of a map that the neck reads stay in floats.
            module.floats = frozenset(range(network.layers_down_to(4) + 1))
            weights, int8 = module.weights, module.quantization
        graph = backend.FORMAT.write(network.whole, weights, None, int8=int8)
        found = backend.load_graph(graph).infer(images.numpy())
    with torch.no_grad():
        maps = module(images)
    if precision == "fp32":
        scores = pick_boxes(maps)[..., 4].numpy()
        assert found[..., 4] == pytest.approx(scores, abs=1e-5)
        assert found[:, 0] == pytest.approx(pick_boxes(maps)[:, 0].numpy(), abs=1e-4)
    assert _of_boxes(found, maps) < TOLERANCE[precision]
    for wrong in (found[..., [1, 0, 3, 2, 4, 5]], found[::-1].copy()):
        assert _of_boxes(wrong, maps) > 3 * _of_boxes(found, maps)


@pytest.mark.parametrize("paths", ["sampled", "all"])
def test_in_a_dense_space_every_path_has_the_neck_that_is_priced_and_trained(paths):
    widths = ((8, 2), (10, 4), (12, 4), (16, 8))
    blocks = [{"width": width, "reduction": at, "stacking": 0} for width, at in widths]
    space = tiny_space(blocks=blocks, ops=["residual_k3"], max_jump=3).for_boxes(2)
    space = space.replace(tail_op="neck_k3_s2_d1", other_tail_widths=[6])
    encoding = Encoding(space)
    supernet, costs = (
        Supernet(encoding, SearchSettings(paths=paths)),
        encoding.costs(lambda p: p.macs),
    )
    for choice in all_choices(encoding):
        network = encoding.architecture(choice)
        assert {*network.segments} <= {*space.segments()}
        assert costs.of(choice) == network.whole.macs
        images = probe_images(network, 4, 0)
        assert torch.allclose(
            supernet.run_choice(images, choice), supernet.inherit(choice)(images), atol=1e-4
        )


@pytest.mark.parametrize("name", ["onnxruntime", "litert", "openvino"])
@pytest.mark.parametrize("classes", [1, 3])
def test_every_runtime_suppresses_the_same_boxes(name, classes):
    if not is_installed(BACKENDS[name].LIBRARY):
        pytest.skip(f"{name} is not installed")
    head = place("boxes", Shape(classes + 4, 9, 7), classes + 4)
    maps = torch.randn(2, *head.input, generator=torch.Generator().manual_seed(0)) / 2
    same = np.eye(classes + 4, dtype=np.float32)[..., None, None], np.zeros(classes + 4, np.float32)
    with open_backend(BackendSettings(backend=name, batch_size=2)) as backend:
        graph = backend.FORMAT.write(head, lambda *_: same, None)
        found = backend.load_graph(graph).infer(maps.numpy())
    wanted = pick_boxes(maps).numpy()
    assert found[..., 4] == pytest.approx(wanted[..., 4], abs=1e-5)
    assert found[wanted[..., 4] > 0] == pytest.approx(wanted[wanted[..., 4] > 0], abs=1e-5)


def test_a_necks_entry_is_its_own_time_without_what_makes_its_inputs():
    """On a device where a layer takes its MACs, and a call takes 50 more at either end."""
    neck = detector().segments[-2]
    framed = Framed.of(neck, None)
    graphs = framed.graph, *framed.empty_frames
    timings = {
        g.key: SimpleNamespace(ms=g.macs + 100, spread_ms=0, samples=1, quiet=True) for g in graphs
    }
    assert framed.entry(timings).ms == neck.macs
    assert BACKENDS["onnxruntime"].FORMAT.write(framed.graph, timing_weights, 1)
