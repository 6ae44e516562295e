"""The GPU code paths against doubles. None of this shows that a card works."""

import importlib.machinery
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import fake_gpu
import pytest
from helpers import TINY_TOML, cli, invoke, refused, tiny_space
from simulation import Simulated

from densenas.core.devices import has_kernels
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS
from densenas.latency.gpu import cards, streams
from densenas.latency.gpu.cards import Card
from densenas.latency.gpu.monitor import Monitor
from densenas.search.engine import distributed

TITAN = Card(0, "TITAN Xp", (6, 1), "CUDA 12.6", "0000:01:00.0")
CURRENT = Card(0, "RTX 5090", (12, 0), "CUDA 13.0", "0000:01:00.0")
BUILD = ("latency", "build-lut", "--gpu", 0, "--space", "tiny.toml", "--max-seconds", 0.01)


@pytest.fixture
def machine(monkeypatch):
    Path("tiny.toml").write_text(TINY_TOML)
    tiny_space().architecture([(2, ["mbconv_k5_t2"])]).save("arch.json")

    def install(card, version):
        device = fake_gpu.Device()
        trt = fake_gpu.tensorrt(device, version)
        trt.__spec__ = importlib.machinery.ModuleSpec("tensorrt", None)
        monkeypatch.setitem(sys.modules, "tensorrt", trt)
        monkeypatch.setitem(sys.modules, "pycuda.driver", fake_gpu.pycuda_driver(device))
        monkeypatch.setattr(cards, "_query_cards", lambda: [card])
        monkeypatch.setattr(streams, "torch_problem", lambda index: "No kernels.")
        return device, trt

    return install


def test_the_three_commands_on_a_titan_xp_after_running_out_of_memory(machine, monkeypatch):
    device, trt = machine(TITAN, "8.6.1")
    monkeypatch.setattr(distributed, "torch_problem", lambda index: "No kernels.")
    device.allocations_left = 100
    assert "ran out of memory. Lower --batch-size" in refused(*BUILD)
    kept = Table.load("lut.json").entries
    assert kept
    device.allocations_left = float("inf")
    assert cli(*BUILD)["conditions"]["backend"] == "tensorrt"
    assert kept.items() <= Table.load("lut.json").entries.items()
    assert (
        "Using the CPU, although there is a TITAN Xp"
        in invoke("search", "run", "--steps", 5).stderr
    )
    result = cli("export", "trt", "--max-error", 3)
    assert result["parity_error"] < 1e-4
    assert json.loads(Path("run/model.engine.json").read_text())["origin"][
        "compute_capability"
    ] == [6, 1]
    assert [len(config.cache) for config in trt.builds] == list(range(len(trt.builds)))
    assert not any(config.flags for config in trt.builds)
    assert device.current == 0
    other = cli("export", "trt", "--batch-size", 2, "--out", "two.engine")
    assert other["differences"] == ["batch_size was 1, now 2"]


@pytest.mark.parametrize("version", ["8.6.1", "10.16.1", "11.4.0"])
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_each_version_gets_its_precision_and_a_batch_range(machine, version, precision):
    _, trt = machine(CURRENT, version)
    flags = [
        "--precision",
        precision,
        "--batch-size",
        4,
        "--batch-range",
        "2:8",
        "--workspace-mb",
        64,
    ]
    result = cli("export", "trt", "arch.json", *flags)
    config = trt.builds[0]
    assert (config.range, config.workspace) == ((2, 8), 64 << 20)
    assert (trt.BuilderFlag.TF32 in config.flags) == (precision == "tf32")
    assert (result["parity_error"] > 1e-5) == (precision == "fp16")
    timed = ["latency", "measure", "arch.engine", "--gpu", 0, "--batch-size"]
    assert cli(*timed, 8)["measured_ms"] > 0
    assert "run at batch 9" in refused(*timed, 9)


def test_each_mistake_gets_its_fix(machine):
    machine(TITAN, "10.16.1")
    assert "Install TensorRT 8.6" in refused(*BUILD)
    assert "no fast FP16" in refused(*BUILD, "--precision", "fp16")
    assert "no GPU 3. Give --gpu one of: 0 (TITAN Xp)" in refused(*BUILD, "--gpu", 3)
    assert not Path("lut.json").exists()
    broken = {
        row["backend"]: row["problem"] for row in cli("doctor")["backends"] if row["gpu"] == 0
    }
    assert "[pascal]" in broken["tensorrt"]
    machine(CURRENT, "10.16.1")
    assert "no CUDA graphs" in refused("export", "trt", "arch.json", "--cuda-graphs")
    cli("export", "trt", "arch.json")
    machine(CURRENT, "11.4.0")
    message = refused("latency", "measure", "arch.engine", "--gpu", 0)
    assert "Version tag does not match" in message
    assert "export trt --force" in message


class SharedCard(Simulated):
    """At module level, so that the processes of other cards can import it."""

    loaded: list[str] = []  # noqa: RUF012

    def __init__(self, settings):
        super().__init__(settings.replace(gpu=None))
        self.settings, self.card = settings, TITAN
        Path(f"used-{settings.gpu}-{os.getpid()}").touch()


def test_identical_cards_share_a_table(monkeypatch):
    second = Card(1, "TITAN Xp", (6, 1), "CUDA 12.6", "0000:02:00.0")
    monkeypatch.setattr(
        cards, "_query_cards", lambda: [TITAN, second, Card(2, "A100", (8, 0), "", "")]
    )
    monkeypatch.setitem(BACKENDS, "torch", SharedCard)
    assert "identical" in refused("latency", "build-lut", "--gpu", "0,2", "--backend", "torch")
    table = build_table(
        tiny_space(), settings=BackendSettings(backend="torch", gpu=0), more_gpus=[1]
    )
    assert table.error.mean_percent < 3
    assert list(Path().glob("used-1-*"))


def test_the_monitor_reports_throttling_and_other_processes(monkeypatch):
    nvml = SimpleNamespace(
        NVMLError=KeyError,
        NVML_CLOCK_SM=1500,
        NVML_CLOCK_MEM=5000,
        NVML_TEMPERATURE_GPU=84,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByPciBusId={TITAN.pci_bus_id: 1}.get,
        nvmlDeviceGetClockInfo=lambda handle, kind: kind,
        nvmlDeviceGetTemperature=lambda handle, kind: kind,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0x20,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [1, 2],
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    with Monitor(TITAN) as monitor:
        assert monitor.readings["max_temperature_c"] == 84
    assert monitor.warnings == ["another process was using the card", "the card throttled (heat)"]


def test_which_torch_builds_have_kernels():
    assert has_kernels((6, 1), ["sm_50", "sm_60", "sm_90"])
    assert not has_kernels((6, 1), ["sm_75", "sm_120", "compute_120"])
    assert has_kernels((12, 1), ["sm_90", "compute_90"])


DRIVER = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int *out) { *out = 12060; return 0; }
int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cuDeviceGet(int *out, int index) { *out = index; return 0; }
int cuDeviceGetAttribute(int *out, int which, int d) { *out = which == 75 ? 6 : 1; return 0; }
int cuDeviceGetName(char *out, int size, int d) { strcpy(out, "TITAN Xp"); return 0; }
int cuDeviceGetPCIBusId(char *out, int size, int d) { strcpy(out, "0000:01:00.0"); return 0; }
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc")
def test_cards_are_read_from_a_driver_library():
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "libcuda.so.1"],
        input=DRIVER,
        text=True,
        check=True,
    )
    code = "from densenas.latency.gpu.cards import *; print(list_cards())"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(Path.cwd())}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        == f"{[TITAN]}\n"
    )
