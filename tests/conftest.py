import gc
import importlib.machinery
import shutil
import sys
from pathlib import Path

import fake_gpu
import pytest
import sizes
import torch
from helpers import TINY_TOML, cli, tiny_space

from densenas.core import cards
from densenas.data.readers.named import NAMED
from densenas.latency.timing.gpu import streams
from densenas.latency.timing.runtime import Runtime


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all of torch's objects."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def small_sizes():
    with pytest.MonkeyPatch.context() as patch:
        sizes.shrink(patch)
        yield


@pytest.fixture
def whole_sample(monkeypatch):
    monkeypatch.setitem(NAMED, "sample", sizes.WHOLE_SAMPLE)


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch, request):
    """Each test has a folder and a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DENSENAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if request.path.parent.name not in ("latency", "gpu"):  # Only those judge a table's fit.
        monkeypatch.setattr("densenas.latency.tables.work._NEW_NETWORKS", (4, 4))
        monkeypatch.setattr("densenas.latency.tables.work._REFERENCE_SHARES", (0.1, 0.6))
        monkeypatch.setattr("densenas.latency.timing.runtime.BURST_MS", 0.5)
        monkeypatch.setattr("densenas.latency.tables.builder._EXTRA_SECONDS", 0.1)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def finished_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        torch.set_num_threads(1)
        (folder / "tiny.toml").write_text(TINY_TOML)
        low, high = cli("latency", "build-lut", "--space", "tiny.toml", "--max-seconds", 2)[
            "range_ms"
        ]
        target = f"{0.7 * low + 0.3 * high}:{0.2 * low + 0.8 * high}"
        cli("search", "run", "--data", "sample", "--steps", 120, "--target-ms", target)
        cli("search", "train", "--steps", 150)
    return folder


@pytest.fixture
def finished(finished_folder, tmp_path):
    """In the test's folder: a real table in lut.json, and a searched and trained run."""
    shutil.copytree(finished_folder, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
def machine(monkeypatch):
    """A function that installs the doubles of a card and of a version of TensorRT."""
    Path("tiny.toml").write_text(TINY_TOML)
    tiny_space().architecture([(2, ["mbconv_k5_t2"])]).save("arch.json")

    def install(card, version):
        device = fake_gpu.Device()
        trt = fake_gpu.tensorrt(device, version)
        trt.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
        monkeypatch.setitem(sys.modules, "tensorrt", trt)
        monkeypatch.setitem(sys.modules, "pycuda.driver", fake_gpu.pycuda_driver(device))
        monkeypatch.setattr(cards, "_query_cards", lambda: [card])
        monkeypatch.setattr(streams, "_in_torch", lambda card: "No kernels.")
        monkeypatch.setattr(Runtime, "pause", lambda runtime, seconds: None)
        return device, trt

    return install
