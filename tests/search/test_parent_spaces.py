"""Searching inside a pretrained network."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import child
import forks
import numpy as np
import pytest
import seeded
import torch
from helpers import (
    assert_the_reports_commands_repeat,
    cli,
    made_up_table,
    refused,
    small_parent,
    tiny_space,
    write_folders,
)

from densenas.core import load_architecture, load_model, load_space
from densenas.core.networks.folding import with_norms_folded
from densenas.core.networks.probes import random_network
from densenas.core.ops.layers import Layer
from densenas.core.ops.slices import slices
from densenas.core.sources import spaces as sources
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.measuring.measurement import predicted_only
from densenas.pipeline import planning
from densenas.search import SearchSettings, load_data, search
from densenas.search.prune.importance import sort_channels
from densenas.search.prune.method import _cut_up
from densenas.search.prune.reconstruction import _refit_closings
from densenas.search.prune.subnets import ParentWeights, routes_by_size, whole_choice
from densenas.search.select import budget
from densenas.search.select import cost_model as cost_model
from densenas.search.select.problem import Problem
from densenas.search.select.viterbi import best_within
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run
from densenas.train.tasks.classification.task import Classification

FAMILIES = ["mobilenetv3_large_100", "mobilenetv4_conv_medium", "efficientnet_lite0"]
RESNET = load_space("resnet").adapt(32, 3, 5).architecture([(1, ["basic_block", "bottle_neck"])])


def test_slices_by_hand():
    found = slices(Layer("ir_k5_e240_hse64_hswish", 40, 40))
    assert len(found) == 20
    assert found["whole"] == "ir_k5_e240_hse64_hswish"
    assert found["50%+no gate+3x3"] == "ir_k3_e128_hswish"
    assert slices(Layer("ds_k3_relu", 16, 16)) == {"whole": "ds_k3_relu"}
    assert slices(Layer("bottle_neck", 256, 256))["25%"] == "bottle_neck_e16"


@pytest.mark.parametrize("name", FAMILIES)
def test_the_whole_parent_is_a_candidate_at_each_size_and_costs_add_up(name):
    space = load_space(small_parent(name)).at_sizes([32, (40, 56)])
    encoding, rng = Encoding(space), np.random.default_rng(0)
    macs = encoding.costs(lambda part: part.macs)
    for size, routes in zip(space.input_sizes, routes_by_size(encoding), strict=True):
        assert encoding.architecture(whole_choice(encoding, routes[0])) == load_architecture(
            name, size
        )
    uniform = Distribution(encoding)
    drawn = [uniform.sample(rng) for _ in range(1500)]
    assert np.mean([macs.of(c) for c in drawn]) == pytest.approx(uniform.mean(macs), rel=0.04)
    for choice in drawn[:20]:
        network = encoding.architecture(choice)
        assert network.macs == macs.of(choice)
        assert set(network.segments) <= set(space.segments())
    cost = macs.of(drawn[0])
    for choice in best_within(uniform.along(drawn[0].edges), macs, 0.9 * cost, cost, 5):
        assert choice.edges == drawn[0].edges


@pytest.mark.parametrize("name", [*FAMILIES, "resnet"])
def test_sorting_channels_keeps_the_logits_and_puts_dead_ones_last(name):
    architecture = RESNET if name == "resnet" else load_architecture(small_parent(name), 32)
    network, images = random_network(architecture), torch.from_numpy(seeded.images((32, 32)))
    reader = "1.second" if name == "resnet" else "3.project"
    with torch.no_grad():
        network.get_submodule(reader).conv.weight[:, 1] = 0
    before = network(images)
    order = sort_channels(Classification(), architecture, network, [(images, torch.arange(4))])
    torch.testing.assert_close(network(images), before, atol=1e-4, rtol=1e-4)
    assert order[reader][-1] == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_the_parts_start_as_the_parent_and_a_part_inherits_what_it_computes(name):
    parent = load_model(small_parent(name), 48)
    encoding = Encoding(load_space(name).at_sizes([32, 48]))
    run = Run(RunFolder("run"), load_data(write_folders(Path("pets"))), Distributed.join("cpu"))
    settings, costs = SearchSettings(augment="none"), cost_model.CostModel(encoding, None)
    problem = Problem(run, settings, costs, None, parent.preprocessing, parent, False)
    vars(problem)["encoding"] = encoding  # With the parent's own head, as no fine-tuning is done.
    images = torch.from_numpy(seeded.images((48, 48))).repeat(3, 1, 1, 1)
    images = images + 0.3 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    parts, header = _cut_up(problem, parent)
    alpha = np.array(header.alpha)
    whole = whole_choice(encoding, routes_by_size(encoding)[-1][0])
    close = {"atol": 5e-3, "rtol": 5e-3}
    torch.testing.assert_close(
        parts.run_choice(images, whole), parent.network.train()(images), **close
    )
    assert (alpha[:, 0] == 0).all() and alpha.min() < -1
    for seed in range(4):
        choice = Distribution(encoding).sample(np.random.default_rng(seed))
        alone = parts.inherit(choice).train()(parts.sized(images, choice))
        torch.testing.assert_close(parts.run_choice(images, choice), alone, **close)


def test_a_teacher_with_its_norms_folded_gives_the_same_answers():
    network = random_network(load_architecture(small_parent(), 32)).eval()
    images, folded = torch.from_numpy(seeded.images((32, 32))), with_norms_folded(network)
    torch.testing.assert_close(folded(images), network(images), atol=1e-4, rtol=1e-4)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())


def test_from_a_table_to_a_front_a_comparison_and_a_repeat(monkeypatch):
    # `search compare` refuses a teacher near chance, as four steps on smaller images leave it.
    monkeypatch.setattr("densenas.search.prune.teacher._LEAST_SIDE_PX", 160)
    name = small_parent()
    write_folders(Path("pets"), each=30, size=(70, 80))
    space = load_space(name).at_sizes([32, 64]).adapt(classes=2)
    table = made_up_table(space)
    table.save("lut.json")
    target = 1.05 * table.total_ms(space.parent(32))
    short = ["--steps", 4, "--batch-size", 8]
    found = cli(
        "search",
        "run",
        "--data",
        "pets",
        "--target-ms",
        target,
        *short,
        "--settings",
        '{"candidates": 4}',
    )
    assert found["parent"] == str(Path(name).resolve())
    winner = load_model("run/initial.safetensors")
    assert winner.architecture == load_architecture("run")
    assert tuple(found["input_size"]) == winner.preprocessing.input_size
    assert found["predicted_ms"] == pytest.approx(table.total_ms(winner.architecture))
    assert 0.9 * target <= found["predicted_ms"] <= target
    assert cli("latency", "predict", name)["predicted_ms"] == pytest.approx(
        table.total_ms(space.parent())
    )
    assert cli("space", "show", name)["range_ms"][1] == pytest.approx(
        table.total_ms(space.parent())
    )

    trained = cli("search", "train", *short)
    plan = json.loads(Path("run/train-settings.json").read_text())
    assert plan["teacher_identity"] and plan["settings"]["optimizer"] == "adamw"
    assert_the_reports_commands_repeat("pets", "lut.json")

    shutil.rmtree(name)
    loose = cli("search", "derive", "--target-ms", 100 * target, "--out", "loose.json")
    assert load_architecture("loose.json") == space.parent()
    assert loose == cli("search", "derive", "--target-ms", 100 * target, "--out", "loose.json")
    cli("search", "train", "loose.json", "--data", "pets", *short, "--lr", 1e-12, "--out", "loose")
    torch.testing.assert_close(
        *(list(load_model(m).network.parameters()) for m in ("loose", "loose.safetensors"))
    )
    compared = cli("search", "compare", "--randoms", 1, *short)["contenders"]
    assert [one["kind"] for one in compared] == ["found", "random", "parent", "distilled-parent"]
    assert compared[0]["top1"] == [trained["top1"]]
    assert compared[2]["architecture"]["input_size"] == [32, 32]
    assert "whole parent at 32x32, distilled" in Path(cli("report")["path"]).read_text()


def test_a_measured_winner_leaves_headroom_for_the_next_measurement(monkeypatch):
    write_folders(Path("pets"), each=30, size=(70, 80))
    space = load_space(small_parent()).at_sizes([32]).adapt(classes=2)
    table = made_up_table(space)

    def timed(table, load, ms, max_seconds):
        return predicted_only(table, ms).replace(measured_ms=ms, uncorrected_ms=ms, median_ms=ms)

    monkeypatch.setattr(cost_model, "at_hand", lambda table: True)
    monkeypatch.setattr(budget, "measure_under", timed)
    # The whole parent would just fit.
    target = 1.005 * table.total_ms(space.parent())
    found = search(
        table, "pets", SearchSettings(target=target, steps=4, batch_size=8, candidates=4)
    )
    assert 0.9 * target <= found.measured_ms <= 0.98 * target
    assert found.target == target


def test_a_student_learns_its_teachers_answers_against_the_labels(monkeypatch):
    write_folders(Path("pets"), each=30)
    shutil.copytree("pets/cat", "swapped/dog")
    shutil.copytree("pets/dog", "swapped/cat")
    tiny_space().architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    flags = ["search", "train", "net.json", "--steps", 40, "--batch-size", 16]
    assert cli(*flags, "--data", "swapped", "--input-size", 20, "--out", "teacher")["top1"] == 100
    taught = [*flags, "--teacher", "teacher", "--settings", '{"teacher_weight": 1}']
    assert "gets 0%" in refused(*taught, "--data", "pets")
    monkeypatch.setattr(
        "densenas.train.teachers.distillation.vetted", lambda _, model, *rest: model
    )
    write_folders(Path("new"), each=30, seed=1)
    assert cli(*taught, "--data", "new")["top1"] == 0
    assert "other classes" in refused(*taught, "--data", "sample", "--out", "other")


def test_run_takes_a_parent_for_photos(monkeypatch):
    write_folders(Path("pets"), each=12, size=(70, 80))
    name = small_parent()
    for module in (planning, sources):
        monkeypatch.setattr(module, "PARENTS", (name,))
    flags = [
        "run",
        "--data",
        "pets",
        "--input-size",
        32,
        "--max-seconds",
        0.1,
        "--no-measure",
        "--margin",
        0,
    ]
    flags += ["--search-epochs", 1, "--epochs", 1]
    result = cli(*flags, "--target-ms", 50)
    assert (result["parent"], result["input_size"]) == (str(Path(name).resolve()), [32, 32])
    assert cli(*flags, "--target-ms", 50) == result
    assert "The budget is not confirmed" in refused(*flags, "--target-ms", 50, "--check")


@pytest.mark.parametrize("missing", [0, 1])
def test_a_run_that_cannot_get_a_parent_stops_and_names_the_cause(monkeypatch, missing):
    """Neither a search from scratch nor a lighter parent takes its place."""
    write_folders(Path("pets"), each=12, size=(200, 200))
    parents = [small_parent(), small_parent("mobilenetv2_100")]
    parents[missing] = "timm/absent"
    for module in (planning, sources):
        monkeypatch.setattr(module, "PARENTS", tuple(parents))
    unreachable = Mock(side_effect=ConnectionError("There is no route to the hub."))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    said = refused("run", "--data", "pets", "--target-ms", 1000)
    assert all(words in said for words in ("timm/absent", "no route", "`--space mobile`"))
    assert not [*Path("run").glob("*.json")]


def test_two_ranks_search_and_distil():
    write_folders(Path("pets"), each=20)
    space = load_space(small_parent()).at_sizes([32]).adapt(classes=2)
    (table := made_up_table(space)).save("lut.json")
    flags = [
        "--lut",
        "lut.json",
        "--data",
        "pets",
        "--target-ms",
        0.7 * table.total_ms(space.parent()),
    ]
    flags += ["--search-epochs", 2, "--epochs", 2, "--json"]
    assert forks.on_two_ranks(child.command, "run", *flags) == [0, 0]
    result = json.loads(Path("rank0.out").read_text())
    assert (
        result["parent"]
        and result["top1"] == result["exported_top1"] == cli("search", "eval")["top1"]
    )


@pytest.mark.parametrize("op", ["ir_k3_e32_hswish", "basic_block_e32"])
def test_a_narrow_candidate_makes_up_for_channels_that_repeat_its_own(op):
    whole, part = (Layer(name, 8, 8) for name in (op, op.replace("32", "16")))
    torch.manual_seed(0)
    weights, x = ParentWeights([whole, part], 1e-5).requires_grad_(False), torch.randn(16, 8, 9, 9)
    for name, values in weights.named_parameters():
        if len(values) == 32:
            values[16:] = values[:16]
        elif name.endswith("scale"):
            values.fill_(1)
        elif name.startswith(f"{op}-second-w"):  # Only the centre of a kernel is refitted.
            values[:, 16:] *= torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    _refit_closings(weights, whole, [part], x, None)
    assert (weights(x, part) - weights(x, whole)).std() < 0.03
