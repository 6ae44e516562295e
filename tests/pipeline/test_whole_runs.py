"""`densenas run` when it is stopped, starved of time, or given a mistaken flag."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_TOML,
    cli,
    invoke,
    made_up_table,
    refused,
    small_parent,
    tiny_space,
    write_folders,
)

from densenas.core import load_architecture, load_model, load_space
from densenas.data.stores import FileStore
from densenas.latency.measuring import measurement
from densenas.search.prune import method
from densenas.train.teachers import distillation
from densenas.train.trainer import Trainer


@pytest.fixture(autouse=True)
def pets():
    write_folders(Path("pets"), each=20, size=(70, 80))


def test_a_run_that_is_stopped_while_its_teacher_trains_keeps_its_space(monkeypatch):
    sizes = iter([[32], [48]])
    monkeypatch.setattr(
        method, "choose_parent", lambda run, first, sizing: first.at_sizes(next(sizes))
    )
    flags = ["run", "--data", "pets", "--space", small_parent(), "--target-ms", 50, "--no-measure"]
    flags += ["--max-seconds", 0.1, "--search-epochs", 2, "--epochs", 1, "--max-minutes", 20]

    def stop(task):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "finish", stop)
        assert invoke(*flags).exit_code == 130
    assert Path("run/teacher/train-checkpoint.pt").exists()
    assert cli(*flags)["input_size"] == [32, 32]


@pytest.mark.parametrize("share", [1.05, 0.7])
def test_too_little_time_goes_to_one_network_and_more_time_is_accepted(share):
    space = load_space(name := small_parent()).at_sizes([32, 64]).adapt(classes=2)
    (table := made_up_table(space)).save("table.json")
    target = share * table.total_ms(space.parent(32))
    flags = ["run", "--data", "pets", "--lut", "table.json", "--target-ms", target]
    flags += ["--search-epochs", 2, "--epochs", 2, "--max-minutes"]
    starved = invoke(*flags, 0.001)
    assert "Warning: There was too little time to search" in starved.stderr
    assert "Warning: Training was cut short by --max-minutes" in starved.stderr
    assert starved.stderr.endswith("Next: search eval run\n")
    assert not Path("run/teacher/train.json").exists()
    assert table.total_ms(load_architecture("run")) <= target
    assert (load_architecture("run") == space.parent(32)) == (share > 1)
    stems = (load_model(m).network[0].conv.conv.weight for m in (name, "run/initial.safetensors"))
    torch.testing.assert_close(*stems)
    assert "more --max-minutes" in refused("search", "compare")
    first = Path("run/model.safetensors").read_bytes()
    cli("search", "derive", "--target-ms", 0.9 * target, "--out", "lean.json")
    assert table.total_ms(load_architecture("lean.json")) <= 0.9 * target

    result = cli(*flags, 20)
    assert result["supernet_top1"] is not None and "too little" not in str(result["warnings"])
    assert Path("run/earlier-1/model.safetensors").read_bytes() == first
    assert cli(*flags, 30) == cli(*flags, 5) == result


def test_a_starved_search_from_scratch_is_skipped_too():
    (table := made_up_table(space := tiny_space(channels=3, classes=2))).save("table.json")
    target = 1.2 * table.total_ms(space.architecture([(2, ["mbconv_k5_t2"])]))
    result = cli(
        "run",
        "--data",
        "pets",
        "--lut",
        "table.json",
        "--target-ms",
        target,
        "--max-minutes",
        0.001,
    )
    assert result["supernet_top1"] is None and 0.8 * target < result["predicted_ms"] <= target


def test_a_training_that_was_cut_short_takes_more_time():
    tiny_space().architecture([]).save("net.json")
    flags = ["search", "train", "net.json", "--data", "pets", "--steps", 30]
    assert cli(*flags, "--max-minutes", 1e-6)["history"][-1]["step"] == 1
    assert cli(*flags)["history"][-1]["step"] == 30
    assert json.loads(Path("run/earlier-1/train.json").read_text())["history"][-1]["step"] == 1


def test_no_measure_times_no_network_and_a_wrong_teacher_is_found_first(monkeypatch):
    Path("tiny.toml").write_text(TINY_TOML)
    flags = ["run", "--data", "pets", "--space", "tiny.toml", "--max-seconds", 0.1, "--no-measure"]
    flags += ["--search-epochs", 1, "--epochs", 1, "--margin", 0]
    assert "teachr" in refused(*flags, "--teacher", "teachr")
    assert not Path("run").exists()
    with monkeypatch.context() as patch:
        patch.delattr(measurement, "measure_runner")
        result = cli(*flags)
    assert (result["measured_ms"], result["budget"]) == (None, "not confirmed")
    assert cli("export", "onnx")["measured_ms"] > 0


def test_a_teacher_is_loaded_once_and_each_test_image_is_decoded_once(monkeypatch):
    for seed, (split, each) in enumerate({"train": 20, "test": 6}.items()):
        write_folders(Path("d", split), each=each, size=(70, 80), seed=seed)
    (space := tiny_space(channels=3, classes=2)).architecture([]).save("net.json")
    made_up_table(space).save("table.json")
    cli("search", "train", "net.json", "--data", "d", "--steps", 40, "--out", "teacher")
    load, decode, loaded, decoded = distillation.load_classifier, FileStore.open, [], Counter()

    def counted(store, index, at_least_px=None, *rest):
        decoded[store.title(index)] += at_least_px is None
        return decode(store, index, at_least_px, *rest)

    monkeypatch.setattr(distillation, "load_classifier", lambda n: loaded.append(n) or load(n))
    monkeypatch.setattr(FileStore, "open", counted)
    flags = ["--data", "d", "--lut", "table.json", "--search-epochs", 1, "--epochs", 1]
    cli("run", *flags, "--teacher", "teacher", "--workers", 0)
    assert len(loaded) == 1
    assert [count for name, count in decoded.items() if name.startswith("test")] == [1] * 12
