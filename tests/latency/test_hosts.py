"""Measuring through an agent: over a real ssh connection, and in another interpreter."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import fake_gpu
import numpy as np
import pytest
import sshd
from helpers import TINY_TOML, cli, invoke, made_up_table, refused, tiny_space, write_folders

from densenas.core import DensenasError
from densenas.latency import Table, build_table, measure, measuring_on
from densenas.latency.backends import monitor
from densenas.latency.hosts import current_host, link
from densenas.latency.hosts.link import LinkError
from densenas.latency.hosts.ssh import agent_command
from densenas.latency.timing import board, machine, wire
from densenas.latency.timing.gpu.sensors import Reading
from densenas.latency.timing.install_advice import install_advice

NETWORK = tiny_space().architecture([(2, ["mbconv_k5_t2"])])
XAVIER = fake_gpu.Card(0, "Xavier", (7, 2), "CUDA 11.4", fake_gpu.TITAN.pci_bus_id)
DEVICE = str(sshd.DEVICE_PYTHON)
ON_BOARD = "--host", "board", "--python", DEVICE


@pytest.fixture
def server(monkeypatch):
    if not (sshd.SSHD and sshd.SSH and sshd.DEVICE_PYTHON.exists()):
        pytest.skip("needs openssh-server, and the Python 3.8 of `make device`")
    Path("tiny.toml").write_text(TINY_TOML)
    with sshd.serving("server") as path:
        monkeypatch.setenv("PATH", path)
        yield Path("server").resolve()


def none_left(server):
    end_s = time.monotonic() + 20
    while sshd.agents(server) and time.monotonic() < end_s:
        time.sleep(0.05)
    return not sshd.agents(server)


def test_a_whole_run_gets_its_verdict_from_the_device_and_trains_without_it(server):
    write_folders(Path("pets"))
    flags = ["run", "--data", "pets", "--space", "tiny.toml", "--max-seconds", 0.3]
    flags += ["--search-epochs", 1, "--epochs", 2]
    result = cli(*flags, *ON_BOARD)
    export = result["export"]
    assert export["conditions"]["versions"] == {"onnxruntime": "1.19.2"} and export["comparable"]
    assert export["scored_with"].startswith("onnxruntime on ")
    assert result["exported_top1"] == result["top1"] and result["search"]["measured_ms"]
    assert result["frame_ms"] is None  # It has no OpenCV.
    assert none_left(server) and not [*(server / "home").iterdir()]
    assert "board" not in "".join(p.read_text() for p in Path("run").glob("*.json")).split('"')
    assert cli("latency", "measure", "run/model.onnx", *ON_BOARD)["comparable"]
    assert not cli("latency", "measure", "run/model.onnx")["comparable"]
    assert "lacks cv2" in refused("latency", "measure", "run", "--frame-size", "9x9", *ON_BOARD)

    for path in [Path("run/train.json"), *Path("run").glob("model.*")]:
        path.unlink()
    (server / "cut").write_text("1")
    assert "same command" in refused(*flags, "--host", "slow", "--python", DEVICE)
    assert Path("run/model.safetensors").exists()
    assert cli(*flags, *ON_BOARD)["export"]["sha256"] == export["sha256"]


def test_a_link_that_is_cut_at_ten_random_moments_loses_nothing(server, monkeypatch):
    monkeypatch.setattr("densenas.latency.hosts.remote._GROUP_BYTES", 4 * 2**20)
    kept, cuts = {}, 0
    for limit_bytes in sorted(np.random.default_rng(0).integers(3_000, 40_000, 10)):
        (server / "cut").write_text(str(limit_bytes))
        with pytest.raises(LinkError, match="same command"), measuring_on("slow", DEVICE):
            while True:  # Until the cut, in case the table is finished first.
                build_table(tiny_space(), max_seconds=0.05)
                measure(NETWORK, max_seconds=0.05)
        assert none_left(server)
        entries = Table.load("lut.json").entries if Path("lut.json").exists() else {}
        assert kept.items() <= entries.items()
        kept, cuts = entries, cuts + bool(entries)
    with measuring_on("board", DEVICE):
        assert cuts and kept.items() <= build_table(tiny_space(), max_seconds=0.05).entries.items()


def test_the_agent_ends_with_a_killed_workstation_and_a_dead_link_is_made_anew(server):
    code = f"""if True:
        import time, densenas.latency as l
        with l.measuring_on("board", {DEVICE!r}):
            print(l.hosts.current_host().machine.cpu, flush=True), time.sleep(99)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as workstation:
        assert workstation.stdout.readline() and sshd.agents(server)
        workstation.kill()
    assert none_left(server)
    with measuring_on("board", DEVICE):
        assert measure(NETWORK).measured_ms
        current_host()._link._process.kill()
        assert measure(NETWORK).measured_ms


def test_doctor_names_what_is_missing_and_ends_with_the_fastest_flags(server):
    Path("densenas.toml").write_text(f'host = "board"\npython = "{DEVICE}"')
    said = invoke("doctor").stdout
    assert f"board lacks openvino. Run `{DEVICE} -m pip install openvino`." in said
    assert said.splitlines()[-1].startswith("The fastest choice is: --backend onnxruntime")


def test_names_and_paths_stay_text(server):
    for host in ("-oProxyCommand=touch made", "a;touch made", "$(touch made)", "a b", ""):
        assert "is no host name" in refused("doctor", "--host", host)
    said = refused("doctor", "--host", "board", "--python", f"x; touch {Path('made').resolve()}")
    assert "Name its interpreter with --python" in said and not Path("made").exists()
    (server / "home/my env").mkdir()
    (server / "home/my env/python").symlink_to(DEVICE)
    NETWORK.save("net.json")
    assert cli("latency", "measure", "net.json", "--host", "board", "--python", "~/my env/python")


def test_a_run_that_someone_sent_starts_nothing(finished, monkeypatch):
    monkeypatch.chdir("run")
    Path("densenas.toml").write_text('python = "./theirs"')
    assert "lies inside a run" in refused("latency", "measure", ".")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "litert"])
def test_another_interpreter_gives_the_same_conditions_and_answers(backend):
    pytest.importorskip({"litert": "ai_edge_litert"}.get(backend, backend))
    NETWORK.save("net.json")
    Path("numpy.py").write_text("raise SystemExit('The working folder is on the path.')")
    flags = "export", "litert" if backend == "litert" else "onnx", "net.json", "--backend", backend
    here, there = cli(*flags), cli(*flags, "--python", sys.executable)
    assert here["conditions"] == there["conditions"] and there["parity_error"] < 1e-4


def test_an_engine_is_built_there_and_brought_back():
    """The doubles of a Jetson's card, its TensorRT 8.5 and pycuda, in the agent's interpreter."""
    fake_gpu.write_interpreter("python", XAVIER, "8.5.2.2")
    NETWORK.save("net.json")
    flags = "export", "trt", "net.json", "--python", "./python", "--max-seconds", 0.01
    result = cli(*flags)
    assert result["origin"]["compute_capability"] == [7, 2] and result["parity_error"] < 1e-4
    assert Path("net-untrained.engine").read_bytes().startswith(b"8.5.2.2")
    assert "8.5 has no --optimization-level" in refused(*flags, "--optimization-level", 5)


@pytest.mark.parametrize(
    "answer",
    [
        b"\x04\0\0\0junk",
        wire.packed({"cpu": 1}),
        wire.packed([{"$bytes": 0, "dtype": "O", "shape": []}, None, []]),
    ],
)
def test_what_a_device_answers_is_data(answer):
    Path("python").write_text(
        f"#!{sys.executable}\nimport os, sys\nsys.stdin.buffer.readline()\n"
        f"os.write(1, {b'Welcome!' + bytes([10]) + wire.GREETING + answer!r})\n"
        "sys.stdin.buffer.read()"
    )
    Path("python").chmod(0o755)
    with pytest.raises(DensenasError, match="makes no sense"), measuring_on(python="./python"):
        measure(NETWORK)


def test_messages_arrive_as_they_were_sent():
    rng = np.random.default_rng(0)
    for _ in range(20):
        array, blob = rng.random(rng.integers(1, 4, 3), np.float32).T, rng.bytes(rng.integers(9))
        found = wire.unpacked(wire.packed([blob, {"a": array}, "é", blob[::-1]])[4:])
        assert (
            found[::2] == [blob, "é"] and found[3] == blob[::-1] and (found[1]["a"] == array).all()
        )


def test_a_board_is_described_by_its_files():
    for path, text in {
        "proc/device-tree/model": "Raspberry Pi 5 Model B Rev 1.0\0",
        "proc/cpuinfo": "Features\t: fp asimd asimdhp asimddp\nCPU part\t: 0xd0b\n",
        "sys/devices/system/cpu/cpu0/cpufreq/scaling_governor": "ondemand\n",
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        "sys/class/thermal/thermal_zone0/temp": "83500\n",
        "sys/class/thermal/cooling_device0/type": "pwm-fan",
        "sys/class/thermal/cooling_device0/cur_state": "3",
    }.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    assert machine.board_name(Path()) == "Raspberry Pi 5 Model B"
    system = machine.system_settings(Path())
    assert system == {
        "governor": "ondemand",
        "arm_features": "64-bit asimddp asimdhp",
        "power_mode": "2",
    }
    assert board.read_board(Path()) == ({"temperature_c": 83.5}, [], 0)
    Path("sys/class/thermal/cooling_device0/type").write_text("cpufreq-cpu0")
    assert board.read_board(Path()).throttles == ["heat"]

    released = made_up_table(tiny_space()).conditions.replace(device="0xd0b")
    now = released.replace(device="Raspberry Pi 5 Model B (0xd0b)", system=system)
    assert not released.differences(now)
    tuned = now.replace(system=system | {"governor": "performance"})
    assert now.differences(tuned) == ["system.governor was ondemand, now performance"]


@pytest.mark.parametrize(("cools", "paused_s"), [(True, 8), (False, 60)])
def test_a_hot_board_is_given_time_to_cool(monkeypatch, cools, paused_s):
    degrees = [85.0]
    monkeypatch.setattr(monitor.time, "sleep", lambda s: degrees.append(degrees[-1] - cools))
    watch = monitor.Monitor(
        lambda: Reading({"temperature_c": degrees[-1]}, ["heat"] * (degrees[-1] > 80), 0), True
    )
    watch.sample()
    assert (watch.paused_s, watch.warnings) == (paused_s, ["the device throttled (heat)"])


def advice(modules, card=None, **system):
    plain = {"python": "python3", "needs_venv": False, "has_jetpack": False, "system": "Linux"}
    return install_advice(modules, replace(machine.this_machine(), **plain | system), card)


def test_advice_suits_the_system():
    assert advice(["tensorrt", "pycuda"], XAVIER, has_jetpack=True).startswith(
        "Run `sudo apt install python3-libnvinfer`. "
        "Run `PATH=/usr/local/cuda/bin:$PATH python3 -m pip install pycuda 'numpy>=1.24,<2'`."
    )
    assert "tensorrt==8.6.1" in advice(["tensorrt"], fake_gpu.TITAN)
    assert advice(["tensorrt"], fake_gpu.CURRENT) == "Run `python3 -m pip install tensorrt`."
    assert "-m venv" in advice(["numpy"], needs_venv=True)
    assert "64-bit" in advice(["onnxruntime"], architecture="armv7l")
    assert "install tflite-runtime" in advice(["ai_edge_litert"], python_version=(3, 8))
    assert "install ai-edge-litert" in advice(["ai_edge_litert"], python_version=(3, 11))


def test_an_orin_nano_and_a_32_bit_pi_are_known(monkeypatch):
    (model := Path("proc/device-tree/model")).parent.mkdir(parents=True)
    for name, is_jetson in {
        "NVIDIA Orin Nano Developer Kit": True,
        "Raspberry Pi 4": False,
    }.items():
        model.write_text(name)
        assert machine.has_jetpack(Path()) == is_jetson
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert machine.architecture() == "aarch64"
    monkeypatch.setattr(machine.sys, "maxsize", 2**31 - 1)
    assert machine.architecture() == "armv7l"


def test_a_login_prompt_is_shown_and_not_waited_for_for_ever(monkeypatch):
    monkeypatch.setattr(link, "_QUIET_START_S", 0.1)
    monkeypatch.setattr(link, "_LONGEST_START_S", 0.5)
    monkeypatch.setattr(link, "_CLOSING_S", 0.1)
    Path("python").write_text("#!/bin/sh\nprintf 'board login: '\nexec sleep 60\n")
    Path("python").chmod(0o755)
    said = refused("doctor", "--python", "./python")
    assert "It says: board login:" in said and "waiting for a login" in said


def test_we_never_become_the_master_of_the_users_connections(server):
    # A socket's path is short, so it lies in the working folder.
    sharing = "ControlMaster auto\nControlPath master\n"
    (server / "config").write_text(sharing + (server / "config").read_text())
    with measuring_on("board", DEVICE):
        assert current_host().machine.cpu and not Path("master").exists()


@pytest.mark.skipif(not sshd.SSH, reason="there is no ssh")
@pytest.mark.parametrize(
    ("host", "understood"),
    [
        ("::1", {"hostname ::1", "port 22"}),
        ("pi@[::1]", {"hostname ::1", "user pi"}),
        ("pi@[::1]:2222", {"hostname ::1", "user pi", "port 2222"}),
        ("ssh://pi@[::1]:2222", {"hostname ::1", "user pi", "port 2222"}),
        ("pi@localhost:2222", {"hostname localhost", "user pi", "port 2222"}),
    ],
)
def test_ssh_understands_each_way_to_write_an_address(host, understood):
    """`ssh -G` prints its settings, and connects to nothing."""
    command = [sshd.SSH, "-G", "-Fnone", *agent_command(host, None)[1:]]
    assert understood <= set(subprocess.check_output(command, text=True).splitlines())


def test_a_device_paces_and_profiles_by_itself(server):
    NETWORK.save("arch.json")
    flags = ["--fps", 200, "--layers", "--max-seconds", 0.2, *ON_BOARD]
    found = cli("latency", "measure", "arch.json", *flags)
    assert found["paced_fps"] == 200 and found["conditions"]["versions"]["onnxruntime"] == "1.19.2"
    assert all(one["share"] > 0 for one in found["layers"]) and len(found["layers"]) == 4
