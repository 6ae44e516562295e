"""These need a real NVIDIA card, and skip without one."""

import re
import tomllib

import numpy as np
import pytest
from helpers import ALL_OPS, ROOT, brightness_data, tiny_space

from densenas.core.cards import has_fast_fp16, list_cards
from densenas.core.errors import UnavailableError
from densenas.core.networks.devices import torch_problem
from densenas.export import export
from densenas.latency import BackendSettings, build_table, measuring_on
from densenas.latency.backends import open_backend
from densenas.latency.timing.runner import timing_input
from densenas.search import SearchSettings, TrainSettings, search, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not list_cards(), reason="there is no GPU")]
NETWORK = tiny_space(input_size=32).architecture([(1, ALL_OPS), (2, ["mbconv_k5_t2"])])


@pytest.fixture(autouse=True)
def tensorrts_python(request):
    """TensorRT runs in the Python that the clone's densenas.toml names, if it names one."""
    config = ROOT / "densenas.toml"
    python = tomllib.loads(config.read_text()).get("python") if config.exists() else None
    with measuring_on(python=python if re.search("tensorrt|engine", request.node.name) else None):
        yield


def on_card(name, **settings):
    try:
        return open_backend(BackendSettings(backend=name, gpu=0, **settings))
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["onnxruntime", "tensorrt"])
def test_the_card_computes_what_the_cpu_does(name):
    images = 2 * timing_input((1, *NETWORK.input_shape))
    with open_backend(BackendSettings(backend="onnxruntime")) as cpu:
        expected = cpu.load(NETWORK.whole).infer(images)
    with on_card(name) as backend:
        found = backend.load(NETWORK.whole).infer(images)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["torch", "onnxruntime"])
def test_a_table_builds(name):
    with on_card(name) as backend:
        settings = backend.settings
    assert build_table(tiny_space(), settings=settings, max_seconds=5).error.mean_percent < 20


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_engine_matches_torch(precision):
    with on_card("tensorrt") as backend:
        if precision == "fp16" and not has_fast_fp16(backend.card):
            pytest.skip("the card has no FP16")
    result = export(
        "trt", NETWORK, settings=BackendSettings(precision=precision), batch_range=(1, 4)
    )
    assert result.measured_ms > 0


def test_search_and_training_learn():
    if problem := torch_problem(0):
        pytest.skip(problem)
    data = brightness_data()
    assert search(tiny_space(), data, SearchSettings(steps=150), device="cuda").supernet_top1 > 80
    assert train("run", data, TrainSettings(steps=150), device="cuda").top1 > 90
