"""Whole runs with CPU tensors that pose as a card's. None of this shows that a card works."""

from pathlib import Path

import pytest
import torch
from box_sets import scenes, write_yolo
from fake_gpu import TITAN
from helpers import brightness_data, cli, small_parent, tiny_space, write_folders
from posing import pose_as

from densenas.core.cards import Card
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.latency import Table
from densenas.search import TrainSettings, train
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.optimizer import training_dtype
from densenas.train.teachers import distillation as distilling

AMPERE = Card(0, "RTX 3090", (8, 6), "CUDA 12.6", "0000:01:00.0")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name, value in {
        "latency.tables.work._NEW_NETWORKS": (4, 4),
        "core.networks.devices._ROUNDS": 1,
        "core.networks.devices._PROBE_PX": 8,
        # So that fine-tuning in INT8 and the search for sensitive layers run too.
        "train.quantization._MAX_LOSS_POINTS": -1,
    }.items():
        monkeypatch.setattr(f"densenas.{name}", value)


def run_on_the_card(*flags):
    write_folders(Path("pets"), each=20, size=(70, 80))
    flags += "--space", small_parent(), "--input-size", 32, "--gpu", 0, "--max-seconds", 0.01
    return cli("run", "--data", "pets", "--search-epochs", 3, "--epochs", 2, *flags)


def test_a_run_in_int8_on_pascal(machine, monkeypatch):
    machine(TITAN, "8.6.1")
    # Apple's GPUs have no float64, and nothing needs it.
    with pose_as(TITAN, monkeypatch, has_float64=False) as card:
        result = run_on_the_card("--precision", "int8")
    assert {dtype for dtype, _ in card.convolutions} == {torch.float32}
    assert result["export"]["path"] == "run/model.engine" and result["exported_top1"] is not None
    assert Table.load("run/lut.json").conditions.int8_form == "signed-inputs"


def test_a_run_in_mixed_precision_on_ampere_builds_only_what_it_can_use(machine, monkeypatch):
    _, trt = machine(AMPERE, "10.16.1")
    monkeypatch.setattr("densenas.latency.timer.Timer.loading_s_per_layer", 0.5)  # As on a card.
    real, answers = distilling.resized_batch, set()
    monkeypatch.setattr(
        distilling,
        "resized_batch",
        lambda *a: answers.add(torch.is_autocast_enabled("cpu")) or real(*a),
    )
    with pose_as(AMPERE, monkeypatch) as card:
        # Not an engine in FP16: whether so brief a training survives that depends on the processor.
        result = run_on_the_card("--precision", "tf32", "--target-ms", 1000)
    assert card.convolutions[torch.float16, True] and answers == {False}
    assert not card.convolutions[torch.bfloat16, True]
    assert result["budget"] == "met" and len(trt.builds) < 70
    assert not card.in_tf32[False]


@pytest.mark.parametrize(("most_error", "dtype"), [(-1, torch.float32), (1e9, torch.float16)])
def test_a_detector_on_ampere_is_taught_and_scored_without_tf32(
    machine, monkeypatch, most_error, dtype
):
    machine(AMPERE, "10.16.1")
    monkeypatch.setattr("densenas.train.engine.optimizer._MOST_ERROR", most_error)
    write_yolo("set", scenes(36)), write_yolo("set", scenes(12, seed=1), "valid")
    flags = ["--space", small_parent(), "--input-size", "48x64", "--gpu", 0, "--max-seconds", 0.01]
    flags += ["--search-epochs", 1, "--epochs", 1, "--train-batch-size", 8, "--max-missed", 50]
    with pose_as(AMPERE, monkeypatch) as card:
        result = cli("run", "--data", "set", *flags)
        assert cli("search", "eval")["map50"] == pytest.approx(result["map50"])
        if dtype == torch.float32:
            cli("search", "derive", "--target-ms", 0.99 * result["predicted_ms"], "--no-measure")
            cli("export", "trt", "--precision", "int8", "--out", "int8.engine")
    assert result["export"]["path"] == "run/model.engine" and result["exported_map50"] is not None
    assert card.convolutions[torch.float32, False] and not card.in_tf32[False]
    assert card.convolutions[dtype, True] and (card.in_tf32[True] or dtype == torch.float16)
    assert torch.backends.cudnn.allow_tf32  # As the user's program had it.


@pytest.mark.parametrize(
    ("scale", "expected"), [(1, torch.float16), (1e6, torch.bfloat16), (None, None)]
)
def test_the_precision_follows_what_it_does_to_the_answers(monkeypatch, scale, expected):
    images = brightness_data().train
    with pose_as(AMPERE, monkeypatch):
        loader = Loader(
            images, preprocessing_for(images, tiny_space().input_shape), Distributed.join("cuda")
        )
        weight = torch.ones(2, 1, 3, 3, device="cuda")
        # Beyond FP16's range, or a small signal on a large offset.
        offset = 0 if scale else 3000
        found = training_dtype(
            lambda x: torch.conv2d((scale or 1) * x + offset, weight), loader, TrainSettings()
        )
    assert found == expected


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ("data.batches.decoder.Shard.place", lambda _, module: module, "two devices"),
        (
            "data.batches.decoder.augment_batch",
            lambda x, *_, **__: x * torch.ones(12),
            "two devices",
        ),
        ("data.batches.decoder.augment_batch", lambda x, *_, **__: x.numpy(), "NumPy"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, target, fault, message):
    monkeypatch.setattr(f"densenas.{target}", fault)
    network, settings = tiny_space().architecture([]), TrainSettings(steps=2, augment="none")
    with pose_as(TITAN, monkeypatch), pytest.raises((RuntimeError, TypeError), match=message):
        train(network, brightness_data(), settings)
