"""Runs in real processes: killed, stopped, and shared among ranks."""

import copy
import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from itertools import islice
from multiprocessing import active_children, resource_sharer
from pathlib import Path
from threading import Timer

import child
import forks
import pytest
import torch
from helpers import (
    brightness_data,
    cli,
    made_up_table,
    refused,
    tiny_space,
    write_folders,
)

from densenas.core import DensenasError
from densenas.core.storage.files import exclusive
from densenas.data.batches import decoder as image_cache
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.data.files.stores import FileStore
from densenas.search import SearchSettings, TrainSettings, load_data, search, train
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.loop import read_checkpoint
from densenas.train.tasks.classification.task import Classification
from densenas.train.trainer import Trainer

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
NETWORK = tiny_space().architecture([(2, ["mbconv_k5_t2"])])


@pytest.fixture
def uncached(monkeypatch):
    """As for a set too large to cache, which worker processes decode."""
    monkeypatch.setattr(image_cache, "MEMORY_BYTES", 0)
    monkeypatch.setattr(image_cache, "DISK_BYTES", 0)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def stamp(folder):
    try:
        return max((f.stat().st_mtime_ns for f in Path(folder).glob("*checkpoint.pt")), default=0)
    except FileNotFoundError:
        return 0


def test_a_run_killed_at_random_ends_as_one_left_alone():
    child.search_and_train("alone")
    rng, kills = random.Random(0), 0
    killed_in_write = forks.start(child.search_and_train, "killed", "die-in-write")
    assert forks.exit_code(killed_in_write) == -signal.SIGKILL
    for stage in ("search", "search", "train", "train"):
        process = forks.start(child.search_and_train, "killed")
        wait_for(Path(f"killed/{stage}-checkpoint.pt").exists, process)
        before = stamp("killed")
        wait_for(lambda before=before: stamp("killed") != before, process)
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        kills += forks.exit_code(process) == -signal.SIGKILL
    assert kills >= 3
    assert forks.exit_code(forks.start(child.search_and_train, "killed")) == 0
    for name in ("arch.json", "supernet.safetensors", "model.safetensors"):
        assert Path("killed", name).read_bytes() == Path("alone", name).read_bytes(), name
    assert not list(Path("killed").glob("*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_the_report_shows_it(number):
    made_up_table(tiny_space()).save("lut.json")
    arguments = ["search", "run", "--data", "sample", "--steps", "100000"]
    process = forks.start(child.command, *arguments)
    wait_for(Path("run/search-checkpoint.pt").exists, process)
    assert "Another process" in refused(*arguments)
    os.kill(process.pid, number)
    assert forks.exit_code(process) == 130
    errors = Path("child.err").read_text()
    assert f"Saved at step {read_checkpoint(Path('run/search-checkpoint.pt'))['step']}." in errors
    assert "Traceback" not in errors
    assert "unfinished" in Path(cli("report")["path"]).read_text()


def test_changed_settings_data_or_table_are_named():
    table, data, settings = made_up_table(tiny_space()), brightness_data(), SearchSettings(steps=4)
    first = search(table, data, settings)
    for arguments, change in [
        (
            (table, data, settings.replace(seed=1)),
            "run/ was started with different settings: seed was 0, and is now 1",
        ),
        ((table, brightness_data(seed=1), settings), "train_fingerprint was"),
        ((made_up_table(tiny_space(), lambda part: 1.0), data, settings), "table_hash was"),
    ]:
        with pytest.raises(DensenasError, match=change):
            search(*arguments)
    assert search(table, data, settings) == first
    with exclusive(Path("run/run")), pytest.raises(DensenasError, match="Another process"):
        train("run", data)


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    real, writes = os.fsync, iter(range(1000))

    def fsync(descriptor):
        if next(writes) > 5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    arguments = NETWORK, brightness_data(), TrainSettings(steps=12)
    with monkeypatch.context() as patch, pytest.raises(DensenasError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        train(*arguments, checkpoint_seconds=0)
    assert read_checkpoint(Path("run/train-checkpoint.pt"))["step"] == 4
    train(*arguments)
    train(*arguments, "alone")
    assert (
        Path("run/model.safetensors").read_bytes() == Path("alone/model.safetensors").read_bytes()
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_dead_data_worker_is_an_error_and_not_a_hang(uncached, monkeypatch):
    real, parent = FileStore.open, os.getpid()

    def open_or_die(store, *arguments):
        if os.getpid() != parent and Path("run/train-checkpoint.pt").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return real(store, *arguments)

    monkeypatch.setattr(FileStore, "open", open_or_die)
    data, settings = load_data(write_folders(Path("d"))), TrainSettings(steps=200, batch_size=4)
    with pytest.raises(DensenasError, match="data worker died"):
        train(NETWORK.replace(input_size=72), data, settings, checkpoint_seconds=0)
    assert read_checkpoint(Path("run/train-checkpoint.pt"))["step"] >= 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_data_worker_that_dies_while_handing_over_a_batch_is_explained(uncached, monkeypatch):
    others = set(active_children())

    def hang_up(descriptor):
        # The connection drops a moment before the worker's death is known.
        (worker,) = set(active_children()) - others
        Timer(0.1, worker.kill).start()
        raise ConnectionResetError

    monkeypatch.setattr(resource_sharer.DupFd, "detach", hang_up)
    data, settings = load_data(write_folders(Path("d"))), TrainSettings(steps=20, batch_size=4)
    with pytest.raises(DensenasError, match="data worker died"):
        train(NETWORK.replace(input_size=72), data, settings)


def test_two_ranks_keep_identical_parameters_and_count_each_image_once():
    assert forks.on_two_ranks(child.search_and_train, "run", "dump") == [0, 0]
    for stage in ("SupernetTrainer", "Trainer"):
        first, second = (torch.load(f"{stage}-{rank}.pt", weights_only=True) for rank in (0, 1))
        torch.testing.assert_close(first, second, atol=0, rtol=0)
    result = json.loads(Path("run/train.json").read_text())
    assert result["images"] == len(brightness_data().test)
    assert result["top1"] > 90


def test_a_dead_rank_ends_the_run_and_one_process_continues_it():
    assert forks.on_two_ranks(child.search_and_train, "run", "lose-rank") == [1, -signal.SIGKILL]
    assert "Another rank died" in Path("rank0.err").read_text()
    assert read_checkpoint(Path("run/search-checkpoint.pt"))["step"] >= 20
    child.search_and_train("run")
    assert json.loads(Path("run/train.json").read_text())["top1"] > 90


def test_the_command_prints_once_under_torchrun():
    made_up_table(tiny_space()).save("lut.json")
    command = [*TORCHRUN, "-m", "densenas", "search", "run", "--steps", "6", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert json.loads(done.stdout)["history"][-1]["step"] == 6


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stalls", [False, True])
def test_a_full_or_stalled_shared_memory_is_named_and_no_workers_need_none(
    uncached, monkeypatch, stalls
):
    def share(tensor):
        if stalls:
            time.sleep(1)
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", share)
    monkeypatch.setattr("densenas.data.batches.decoder.BATCH_TIMEOUT_S", 0.3 if stalls else 60)
    NETWORK.replace(input_size=72).save("net.json")
    command = ["search", "train", "net.json", "--data", write_folders(Path("d")), "--steps", 4]
    message = refused(*command, "--workers", 1)
    assert "/dev/shm" in message
    assert ("No images came" in message) == stalls
    assert cli(*command, "--workers", 0)["history"][-1]["step"] == 4


def test_a_checkpoint_continues_in_the_other_memory_layout():
    def task(layout):
        images, ranks = (
            brightness_data().train,
            Distributed(torch.device("cpu"), memory_format=layout),
        )
        loader = Loader(images, preprocessing_for(images, network.input_shape), ranks)
        return Trainer(Classification(), network, loader, TrainSettings(), 6)

    network = tiny_space().architecture([(2, ["basic_block"])])
    first, second = task(torch.channels_last), task(torch.contiguous_format)
    list(islice(first.steps(0), 3))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for each in (first, second):
        list(islice(each.steps(3), 2))
    torch.testing.assert_close(
        first.network.state_dict(), second.network.state_dict(), atol=1e-3, rtol=1e-3
    )
