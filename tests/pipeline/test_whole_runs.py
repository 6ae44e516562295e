"""`densenas run` when it is stopped, starved of time, or given a mistaken flag."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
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
from densenas.data.files.stores import FileStore
from densenas.data.sets.images import Images
from densenas.latency import Table
from densenas.latency.measuring import measurement
from densenas.latency.timer import Timer
from densenas.pipeline import planning, stages
from densenas.pipeline.plan import RunPlan
from densenas.search.prune import method
from densenas.train.records import TrainPlan
from densenas.train.teachers import distillation
from densenas.train.trainer import Trainer


@pytest.fixture(autouse=True)
def pets():
    write_folders(Path("pets"), each=20, size=(70, 80))


@pytest.fixture
def inside():
    """A function from a share of the whole parent's latency to the flags of a short run."""
    write_folders(Path("more"), each=40, size=(70, 80))
    space = load_space(small_parent()).at_sizes([16, 32]).adapt(classes=2)
    (table := made_up_table(space)).save("table.json")
    flags = ["run", "--data", "more", "--lut", "table.json", "--augment", "none", "--target-ms"]
    return lambda share: [*flags, share * table.total_ms(space.parent())]


@pytest.mark.parametrize(("share", "stops"), [(0.7, 3), (1.5, 2)])
def test_a_shortened_run_that_is_stopped_in_each_stage_ends_as_one_left_alone(
    inside, monkeypatch, share, stops
):
    """Each later attempt finds a far slower machine, which must change nothing."""
    monkeypatch.setattr(planning, "image_s", lambda *_, **__: 0.5)
    flags = [*inside(share), "--max-minutes", 29 if share < 1 else 2.5]
    assert "of their usual steps" in invoke(*flags, "--out", "alone").stderr
    places = [(Trainer, "finish"), (stages, "_export"), (method, "sensitivities")][:stops]
    for owner, name in places[:1] + places[2:] + places[:1] * (stops > 2) + places[1:2]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, Mock(side_effect=KeyboardInterrupt))
            assert invoke(*flags).exit_code == 130
        monkeypatch.setattr(planning, "image_s", lambda *_, **__: 50)
    assert "The plan" not in invoke(*flags).stderr
    planned, trained = RunPlan.load("run/plan.json"), TrainPlan.load("run/train-settings.json")
    assert trained.total_steps == planned.training.steps < planned.training.usual_steps
    assert len({Path(f, "model.onnx").read_bytes() for f in ("run", "alone")}) == 1


def test_too_little_time_is_refused_and_more_time_starts_again(inside, monkeypatch):
    monkeypatch.setattr(planning, "image_s", lambda *_, **__: 1)
    flags = [*inside(1.5), "--epochs", 2, "--max-minutes"]
    least = re.search(r"--max-minutes (\d+) at the least", refused(*flags, 0.1))[1]
    assert not [*Path("run").glob("*.json")]
    assert "Training was cut short by its time limit" in invoke(*flags, least).stderr
    first = Path("run/model.safetensors").read_bytes()
    result = cli(*flags, 20)
    assert Path("run/earlier-1/model.safetensors").read_bytes() == first
    assert cli(*flags, 30) == cli(*flags, 5) == result


def test_a_parent_that_fits_is_fine_tuned_as_by_search_train_and_gives_subnets_later(monkeypatch):
    write_folders(Path("more"), each=40, size=(70, 80))
    monkeypatch.setattr(Timer, "default_budget_s", lambda *_: 0.1)
    short = ["--data", "more", "--input-size", 32, "--epochs", 1, "--augment", "none"]
    flags = ["run", "--space", name := small_parent(), "--target-ms", 1000, *short]
    result = cli(*flags)
    assert result["predicted_ms"] > 0 and not Path("run/teacher").exists()
    cli("search", "train", name, *short, "--out", "plain")
    ours, plain = (load_model(each).network.state_dict() for each in ("run", "plain"))
    assert all(ours[key].equal(plain[key]) for key in plain)

    shutil.rmtree(name)
    points = cli("search", "derive", "--points", 2, "--no-measure", "--margin", 0)["points"]
    assert points[0]["macs"] < points[1]["macs"] == load_architecture("run").macs
    student = cli("search", "train", points[0]["path"], "--steps", 2, "--out", "lean")
    assert student["teacher_top1"] == result["top1"]
    assert TrainPlan.load("lean/train-settings.json").settings.feature_weight > 0
    assert Table.load("lean/lut.json") == Table.load("run/subnets-lut.json")
    small_parent()
    assert cli(*flags)["train"] == result["train"]
    assert "teacher_top1" not in cli("search", "train", "--epochs", 1, "--force")


def test_a_run_keeps_its_held_out_images_under_any_later_rule(monkeypatch, inside):
    flags = [*inside(1.5), "--epochs", 2]
    cli(*flags, "--out", "alone")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "finish", Mock(side_effect=KeyboardInterrupt))
        assert invoke(*flags).exit_code == 130
    hashes = Images._hashes
    monkeypatch.setattr(Images, "_hashes", lambda images, salt: hashes(images, salt + b"later"))
    assert cli(*flags)["top1"] == cli("search", "eval", "alone")["top1"]
    assert len({Path(f, "model.onnx").read_bytes() for f in ("run", "alone")}) == 1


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
    load, decode, loaded, decoded = distillation.load_predictor, FileStore.open, [], Counter()

    def counted(store, index, at_least_px=None, *rest):
        decoded[store.title(index)] += at_least_px is None
        return decode(store, index, at_least_px, *rest)

    monkeypatch.setattr(distillation, "load_predictor", lambda n: loaded.append(n) or load(n))
    monkeypatch.setattr(FileStore, "open", counted)
    flags = ["--data", "d", "--lut", "table.json", "--search-epochs", 1, "--epochs", 1]
    cli("run", *flags, "--teacher", "teacher", "--workers", 0)
    assert len(loaded) == 1
    assert [count for name, count in decoded.items() if name.startswith("test")] == [1] * 12
