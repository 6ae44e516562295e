"""The GPU code paths against doubles. None of this shows that a card works."""

import gc
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import fake_gpu
import pytest
import torch
from fake_gpu import CURRENT, TITAN
from helpers import ROOT, TINY_TOML, cli, invoke, refused, tiny_space
from simulation import Simulated

from densenas.core import cards
from densenas.core.cards import Card
from densenas.core.networks import devices as memory_layout
from densenas.core.networks.devices import has_kernels
from densenas.latency import BackendSettings, Table, build_table
from densenas.latency.backends import BACKENDS
from densenas.latency.backends.monitor import Monitor
from densenas.latency.backends.tensorrt import engines as engine_cache
from densenas.latency.timer import Timer
from densenas.latency.timing.gpu import streams
from densenas.latency.timing.gpu.sensors import CardSensors, Reading
from densenas.latency.timing.install_advice import TENSORRT_8_RECIPE
from densenas.train.engine import distributed

BUILD = ("latency", "build-lut", "--gpu", 0, "--space", "tiny.toml", "--max-seconds", 0.01)


def test_the_three_commands_on_a_titan_xp_after_running_out_of_memory(machine, monkeypatch):
    device, trt = machine(TITAN, "8.6.1")
    monkeypatch.setattr(distributed, "torch_problem", lambda index: "No kernels.")
    device.allocations_left = 60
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
    assert json.loads(Path("run/untrained.engine.json").read_text())["origin"][
        "compute_capability"
    ] == [6, 1]
    assert trt.made == ["builder", "timing cache"]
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
    timed = ["latency", "measure", "arch-untrained.engine", "--gpu", 0, "--batch-size"]
    assert cli(*timed, 8)["measured_ms"] > 0
    assert "run at batch 9" in refused(*timed, 9)


def test_each_mistake_gets_its_fix(machine):
    machine(TITAN, "10.16.1")
    assert "The TITAN Xp needs TensorRT 8.6" in refused(*BUILD)
    assert "no fast FP16" in refused(*BUILD, "--precision", "fp16")
    assert "no GPU 3. Give --gpu one of: 0 (TITAN Xp)" in refused(*BUILD, "--gpu", 3)
    assert not Path("lut.json").exists()
    broken = {
        row["backend"]: row["problem"] for row in cli("doctor")["backends"] if row["gpu"] == 0
    }
    assert all(line in broken["tensorrt"] for line in TENSORRT_8_RECIPE)
    machine(CURRENT, "10.16.1")
    assert "no CUDA graphs" in refused("export", "trt", "arch.json", "--cuda-graphs")
    cli("export", "trt", "arch.json")
    machine(CURRENT, "11.4.0")
    message = refused("latency", "measure", "arch-untrained.engine", "--gpu", 0)
    assert "Version tag does not match" in message
    assert "export trt --force" in message


class SharedCard(Simulated):
    """At module level, so that the processes of other cards can import it."""

    loaded: list[str] = []  # noqa: RUF012

    def __init__(self, settings):
        super().__init__(settings.replace(gpu=None))
        self.settings, self.card = settings, TITAN
        used = Path(f"used-{settings.gpu}-{os.getpid()}")
        used.write_text("pushed")
        self.runtime.resources.callback(used.write_text, "popped")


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
    assert {path.read_text() for path in Path().glob("used-*")} == {"popped"}


def test_the_monitor_reports_throttling_and_other_processes(monkeypatch):
    nvml = fake_gpu.nvml(others_percent=40)
    nvml.nvmlDeviceGetCurrentClocksThrottleReasons = lambda handle: 0x20
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monitor = Monitor(CardSensors(TITAN).read)
    assert not monitor.readings
    monitor.sample()
    assert (monitor.readings["max_temperature_c"], monitor.readings["median_power_w"]) == (84, 250)
    assert monitor.warnings == ["another process was using the card", "the card throttled (heat)"]


@pytest.mark.parametrize("period_s", [1 / 6, 1.0])
@pytest.mark.parametrize(("others_percent", "is_shared"), [(0, False), (6, False), (25, True)])
def test_our_own_load_is_never_taken_for_another_programs(
    monkeypatch, period_s, others_percent, is_shared
):
    """NVML gives the load of its last whole period. Our work ends at any point within one."""
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    clock.sleep = lambda seconds: vars(clock).update(now_s=clock.now_s + seconds)
    monkeypatch.setattr("densenas.latency.backends.monitor.time", clock)
    for stopped_s in (100.01, 100.5, 100.99):

        def sense(stopped_s=stopped_s):
            began_s = (clock.now_s // period_s - 1) * period_s
            ours = min(max((stopped_s - began_s) / period_s, 0), 1)
            return Reading({}, [], 100 * ours + (1 - ours) * others_percent)

        clock.now_s, monitor = stopped_s, Monitor(sense)
        monitor.sample()
        assert monitor.warnings == ["another process was using the card"] * is_shared
        assert monitor.paused_s == pytest.approx(clock.now_s - stopped_s)


def test_which_torch_builds_have_kernels():
    assert has_kernels((6, 1), ["sm_50", "sm_60", "sm_90"], (12, 6))
    assert not has_kernels((6, 1), ["sm_75", "sm_120", "compute_120"], (13, 0))
    assert has_kernels((12, 1), ["sm_90", "compute_90"], (12, 6))
    assert has_kernels((8, 7), ["sm_80"], (13, 2))


@pytest.mark.skipif(not hasattr(torch.cuda, "DEVICE_REQUIREMENT"), reason="torch has no such table")
def test_kernels_are_judged_as_torch_judges_them():
    known = torch.cuda.DEVICE_REQUIREMENT.keys() - {101, 110}  # One chip, which was renumbered.
    for card, code in itertools.product(known, known):
        expected = card in torch.cuda.DEVICE_REQUIREMENT[code]
        assert has_kernels(divmod(card, 10), [f"sm_{code}"], (12, 6)) == expected, (card, code)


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
    code = "from densenas.core.cards import *; print([*list_cards()])"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(Path.cwd())}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        == f"{[TITAN]}\n"
    )


def test_engines_are_built_once_and_a_damaged_one_again(machine, monkeypatch):
    _, trt = machine(TITAN, "8.6.1")
    cli(*BUILD)
    stored = list(Path("cache").rglob("*.engine"))
    assert len(trt.builds) == len(stored)
    _, trt = machine(TITAN, "8.6.1")  # As in a new process.
    cli(*BUILD, "--force")
    assert not trt.made
    stored[0].write_bytes(stored[0].read_bytes()[:-9])
    cli(*BUILD, "--force")
    assert [config.cache for config in trt.builds] == [b"+"]
    monkeypatch.setattr(engine_cache, "MAX_BYTES", 200_000)
    cli("latency", "measure", "arch.json", "--workspace-mb", 64)
    assert len(trt.builds) == 3  # The network and the gauge are new under these settings.
    assert sum(path.stat().st_size for path in Path("cache").rglob("*.engine")) <= 200_000


def test_skipped_tactics_are_shown_and_leave_nothing_in_the_cache(machine, monkeypatch):
    device, _ = machine(TITAN, "8.6.1")
    device.build_log = [f"Skipping tactic {n} due to insufficient memory" for n in (3, 8)]
    released = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: released.append(True))
    monkeypatch.setattr("gc.collect", lambda: None)
    assert invoke(*BUILD).stderr.count("TensorRT says: Skipping tactic") == 1
    assert "TensorRT skipped tactics for lack of memory" in Table.load("lut.json").doubts
    assert released
    assert not Path("cache/tensorrt").exists()


def test_a_table_says_when_its_ops_are_bound_by_launches(machine, monkeypatch):
    machine(TITAN, "8.6.1")
    tiny = TINY_TOML.replace('"mbconv_k3_t1", ', "").replace("stacking = 2", "stacking = 0")
    Path("tiny.toml").write_text(tiny)
    assert cli(*BUILD)["environment"] == {"launch_bound_share": 0}
    clock = itertools.count(0, 1.0)  # Each launch takes a second.
    monkeypatch.setattr(streams, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert "Build it with --cuda-graphs" in invoke(*BUILD, "--force").stdout


def test_the_card_is_only_sampled_while_it_is_timed_and_a_retry_gets_its_time(monkeypatch):
    events = []

    class SlowToBuild(Simulated):
        loaded = []  # noqa: RUF012

        @staticmethod
        def slowdown(now_s):
            return 1 if now_s < 201 else 3  # Never quiet again, so no job settles.

        def load(self, segment):
            type(self).clock_s += 200
            events.append("load")
            return super().load(segment)

    backend = SlowToBuild(BackendSettings())
    backend.monitor.sample = lambda: events.append("sample")
    timer = Timer(backend)
    timer.time([timer.job(part) for part in tiny_space().segments()[:3]], 2.0)
    assert events[:5] == ["load"] * 4 + ["sample"]
    monkeypatch.setattr("densenas.latency.hosts.base.ThisHost.group_bytes", 1)
    began_s, loaded_s = backend.now_s(), timer.loading_s
    timer.time([timer.job(part) for part in tiny_space().segments()[3:6]], 2.0)
    assert backend.now_s() - began_s - (timer.loading_s - loaded_s) == pytest.approx(2.0, rel=0.1)


def test_a_missing_cudnn_8_is_named(machine, monkeypatch):
    machine(TITAN, "8.6.1")
    monkeypatch.delitem(sys.modules, "tensorrt")
    Path("tensorrt.py").write_text("raise ImportError('libnvinfer_plugin.so.8: cannot open')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("ctypes.CDLL", Mock(side_effect=OSError))
    assert "libcudnn.so.8 cannot be found" in refused(*BUILD)


@pytest.mark.parametrize("rank", [0, 2])
def test_more_ranks_than_cards_are_refused_on_every_rank(monkeypatch, rank):
    for name, value in {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "LOCAL_RANK": rank}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(distributed, "torch_problem", lambda index: "None." if index > 1 else None)
    assert "--nproc-per-node 2" in refused("search", "run", "--macs", "--space", "small")


def test_the_quicker_layout_is_taken_and_a_table_keeps_its_own(monkeypatch):
    times_s = memory_layout.time_formats(torch.device("cpu"), torch.float32, 1, True)
    assert all(0 < seconds < 10 for seconds in times_s.values())
    monkeypatch.setattr(
        memory_layout, "time_formats", lambda *_: {"channels_last": 2, "channels_first": 1}
    )
    choose = memory_layout.quickest_format.__wrapped__
    assert choose(torch.device("cuda"), torch.float32, 32, True) == "channels_first"
    Path("tiny.toml").write_text(TINY_TOML)
    flags = [
        "latency",
        "build-lut",
        "--space",
        "tiny.toml",
        "--backend",
        "torch",
        "--max-seconds",
        0.1,
    ]
    assert cli(*flags, "--layout", "channels_first") == cli(*flags)


def test_an_executable_stack_is_named_with_its_fix(machine):
    device, _ = machine(TITAN, "8.6.1")
    device.start_error = (
        "Unable to load library: libnvinfer_builder_resource.so.8.6.1: cannot enable executable "
        "stack as shared object requires: Invalid argument"
    )
    said = refused(*BUILD)
    assert "patchelf --clear-execstack libnvinfer_builder_resource.so.8.6.1" in said
    assert "glibc" in said and "driver" not in said


def test_the_context_outlives_every_stage(machine):
    device, _ = machine(TITAN, "8.6.1")
    for _ in range(2):
        cli("export", "trt", "arch.json", "--force")
        gc.collect()
    assert (device.retained, device.contexts_lost) == (1, 0)


@pytest.fixture
def gpu_check(monkeypatch):
    """The script, with its commands run in this process, where the doubles are."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    gpu_check = importlib.import_module("gpu_check")

    class InProcess:
        def __init__(self, command, **options):
            self.result = invoke(*(word.replace("32", "2") for word in command[3:]))
            self.returncode = self.result.exit_code

        def communicate(self, timeout):
            return self.result.stdout, self.result.stderr

    monkeypatch.setattr(
        gpu_check, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": InProcess})
    )
    monkeypatch.setattr(
        gpu_check, "SPACE", gpu_check.SPACE.replace("input_size = 96", "input_size = 16")
    )
    monkeypatch.setattr(Timer, "time", partialmethod(Timer.time, at_least=0))
    return gpu_check


def test_the_gpu_check_fails_if_it_never_reaches_tensorrt(machine, gpu_check):
    machine(TITAN, "10.16.1")
    check = gpu_check.Check(Path.cwd(), Path("check.json"), {})
    gpu_check.check_all(check, TITAN)
    last = check.steps["the three commands reach TensorRT"]
    assert last["status"] == "failed" and TENSORRT_8_RECIPE[0] in last["reason"]
    Path("densenas.toml").write_text('python = "env/python"')
    assert gpu_check.tensorrt_python(None) == str(Path.cwd() / "env/python")


def test_the_gpu_check_goes_through_its_steps_on_a_doubled_card(machine, gpu_check):
    _, trt = machine(TITAN, "8.6.1")
    check = gpu_check.Check(Path.cwd(), Path("check.json"), {})
    gpu_check.check_all(check, TITAN)
    steps = json.loads(Path("check.json").read_text())["steps"]
    passed = [name for name, step in steps.items() if step["status"] == "passed"]
    assert passed == [
        "doctor",
        "build-lut, tensorrt",
        "search run, on cpu",
        "search train, on cpu",
        "export trt",
        "export trt, a detector",
        "measure, paced and by layer",
        "export trt, INT8",
        "build-lut, tensorrt, INT8",
    ]
    assert all(
        step["status"] == "skipped" and step["reason"]
        for name, step in steps.items()
        if name not in passed
    )
    assert steps["build-lut, tensorrt"]["error"]["networks"] >= 4
    assert steps["export trt"]["predicted_ms"] == pytest.approx(
        steps["export trt"]["measured_ms"], rel=0.1
    )
    assert len(trt.builds) <= 84


def test_a_card_is_timed_at_a_pace_and_its_profiler_is_read(machine):
    device, _ = machine(TITAN, "8.6.1")
    device.profile.insert(1, ("Reformatting CopyNode for Output Tensor 0 to 0.conv + 0.relu", 0.1))
    table = cli(*BUILD, "--fps", 1000)
    assert table["conditions"]["fps"] == 1000 and table["pace"]["tail_ratio"] >= 1
    found = cli("latency", "measure", "arch.json", "--layers")
    assert found["comparable"] and found["paced_fps"] == 1000
    assert [one["share"] for one in found["layers"]] == pytest.approx([0.5, 0.5, 0, 0])


def test_time_that_tensorrt_10_names_after_no_single_layer_is_charged_to_none(machine):
    """The names are shaped like those in published profiles of TensorRT 10 and 11."""
    device, _ = machine(CURRENT, "10.16.1")
    device.profile = [
        ("__myl_Cast_myl0_1", 0.05),
        ("0_conv_myl0_2", 0.1),
        ("1_expand_myl0_4", 0.2),
        ("__myl_SiluMulCast_myl0_3", 0.15),
        ("1.depthwise+1.project_myl0_5", 0.1),
        ("2_conv_myl0_6", 0.3),
        ("{ForeignNode[2.relu...3.linear]}", 0.1),
    ]
    layers = cli("latency", "measure", "arch.json", "--gpu", 0, "--layers")["layers"]
    assert [one["share"] for one in layers] == pytest.approx([0.1, 0.3, 0.3, 0, 0.3])
    assert layers[-1]["layer"] == "not placed"
    assert "not placed" in invoke("latency", "measure", "arch.json", "--gpu", 0, "--layers").stdout
