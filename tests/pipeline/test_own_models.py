"""The user's own checkpoints, runs and ONNX files, as parents, teachers and rivals."""

import argparse
import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import seeded
import torch
from helpers import (
    ROOT,
    TIMM,
    checkpoint,
    cli,
    invoke,
    made_up_table,
    refused,
    small_parent,
    tiny_space,
    write_folders,
)

from densenas.core import load_architecture, load_model, load_space
from densenas.search import TrainSettings

TORCHVISION = json.loads(gzip.decompress((ROOT / "tests/stored/torchvision.json.gz").read_bytes()))
QUICKLY = "--steps", 3, "--batch-size", 8, "--augment", "none"


def state_of(name):
    return {
        k: torch.from_numpy(seeded.tensor(k, s)) for k, s in TORCHVISION[name]["shapes"].items()
    }


def small_state():
    return safetensors.torch.load_file(Path(small_parent(), "model.safetensors"))


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvisions_networks_give_its_own_logits(name):
    safetensors.torch.save_file(state_of(name), "mine.safetensors")
    expected = np.array(TORCHVISION[name]["logits"])
    found = load_model("mine.safetensors").network(torch.from_numpy(seeded.images(seeded.SIZES[1])))
    assert np.abs(found.detach().numpy() - expected).max() < 1e-3 * expected.std(0).mean() + 1e-5


@pytest.mark.parametrize("name", [name for name, stored in TIMM.items() if "shapes" in stored])
def test_timms_architectures_are_recognised_without_their_config(name):
    shutil.copy(Path(checkpoint(name), "model.safetensors"), "bare.safetensors")
    assert load_architecture("bare.safetensors") == load_architecture(name, 224)


@pytest.mark.parametrize(
    ("file", "prefix", "wrap"),
    [
        ("a.pth", "", lambda state: state),
        ("a.bin", "_orig_mod.module.", lambda state: {"model": state, "best": np.float64(0.9)}),
        (
            "a.pth.tar",
            "module.",
            lambda state: {"args": argparse.Namespace(lr=1), "state_dict": state},
        ),
        ("a.pt", "model.", lambda state: {"state_dict": state | {"loss.weight": torch.ones(2)}}),
    ],
)
def test_wrapped_and_prefixed_files_give_the_same_model(file, prefix, wrap):
    torch.save(wrap({prefix + k: t for k, t in small_state().items()}), file)
    ours, theirs = (load_model(each).network.state_dict() for each in (file, small_parent()))
    assert all(map(torch.equal, ours.values(), theirs.values()))


@pytest.mark.parametrize(
    ("head", "classes"),
    [({}, 2), ({"1": (5, 576)}, 5), ({"0": (64, 576), "2": (5, 64)}, 2), ({"0": (1024, 576)}, 2)],
)
def test_any_classifier_or_none(head, classes):
    state = {k: t for k, t in state_of("mobilenet_v3_small").items() if "classifier" not in k}
    for name, shape in head.items():
        state |= {
            f"classifier.{name}.weight": torch.ones(shape),
            f"classifier.{name}.bias": torch.ones(shape[0]),
        }
    torch.save(state, "a.pth")
    assert load_model("a.pth").network(torch.zeros(1, 3, 32, 32)).shape == (1, classes)


def test_what_cannot_be_read_is_named():
    class Harmful:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    for stored in (torch.nn.Linear(2, 2), {"model": Harmful()}):
        torch.save(stored, "a.pth")
        assert "torch.save(model.state_dict()" in refused("arch", "show", "a.pth")
    assert not Path("ran").exists()
    torch.save({"patch_embed.weight": torch.ones(2)}, "a.pth")
    assert "no architecture that can be read" in refused("arch", "show", "a.pth")
    Path("a.pth").write_bytes(Path("a.pth").read_bytes()[:200])
    assert "truncated" in refused("arch", "show", "a.pth")


def test_a_table_serves_weights_that_lie_elsewhere_and_force_reads_them_again():
    write_folders(Path("pets"), each=20)
    made_up_table(load_space(small_parent()).adapt(32, classes=2)).save("lut.json")
    torch.save(state := small_state(), "mine.pth")
    shutil.rmtree(small_parent())
    flags = "search", "run", "--data", "pets", "--space", "mine.pth", *QUICKLY
    assert cli(*flags)["parent"].endswith("mine.pth")
    trained = invoke("search", "train", *QUICKLY, "--json")
    assert "mine.pth' are unknown" in trained.stderr
    assert "Its teacher gets" in Path(cli("report")["path"]).read_text()
    torch.save(state | {"conv_stem.weight": -state["conv_stem.weight"]}, "mine.pth")
    cli(*flags, "--force")
    kept = load_model("run/teacher/initial.safetensors").network[0].conv.conv.weight
    assert torch.equal(kept, -state["conv_stem.weight"])


def test_a_run_of_ours_is_a_parent(finished):
    write_folders(Path("pets"), each=20)
    flags = "--search-epochs", 1, "--epochs", 1, "--max-seconds", 0.2, "--input-size", 12
    result = cli("run", "--data", "pets", "--space", "run", "--out", "faster", *flags)
    assert result["parent"].endswith("run/model.safetensors")
    assert "are unknown" not in str(result["warnings"])
    assert " pixels, in " in Path("faster/report.html").read_text()


def test_any_onnx_file_is_scored_teaches_and_stands_in_the_report():
    write_folders(Path("pets"), each=30)
    tiny_space(channels=3).architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    ours = cli("search", "train", "net.json", "--data", "pets", "--steps", 30, "--batch-size", 16)
    for flags in ([], ["--bgr", "--batch-size", 4]):
        scored = invoke("search", "eval", cli("export", "onnx", *flags)["path"], "--json")
        assert json.loads(scored.stdout)["top1"] == ours["top1"] == 100
        assert "are unknown" not in scored.stderr

    bare, how = onnx.load("run/model.onnx"), load_model("run").preprocessing
    del bare.metadata_props[:]
    onnx.save(bare, "theirs.onnx")
    assert "Give --onnx-mean and --onnx-std" in refused(
        "search", "eval", "theirs.onnx", "--data", "pets"
    )
    flags = [
        word
        for key in ("mean", "std")
        for word in (f"--onnx-{key}", ",".join(map(str, getattr(how, key))))
    ]
    scores = cli("search", "eval", "theirs.onnx", "--data", "pets", *flags)
    assert (scores["top1"], scores["images"]) == (100, 60)
    Path("names.txt").write_text("\ufeffdog\r\ncat\r\n")
    assert (
        cli(
            "search", "eval", "theirs.onnx", "--data", "pets", *flags, "--onnx-classes", "names.txt"
        )["top1"]
        == 0
    )

    student = "search", "train", "net.json", "--data", "pets", "--out", "student", *QUICKLY
    assert cli(*student, "--teacher", "theirs.onnx", *flags)["teacher_top1"] == 100
    page = Path(cli("report", "student", "--rival", "theirs.onnx", *flags)["path"]).read_text()
    assert "The model to beat, theirs.onnx, gets 100.0%" in page and "are unknown" in page


def test_effort_sets_the_length_of_every_stage():
    steps = [
        TrainSettings.preset("pretrained", effort=e).total_steps(40)
        for e in ("quick", None, "thorough")
    ]
    assert steps == [240, 600, 2400]
    write_folders(Path("pets"), each=20)
    made_up_table(load_space(small_parent()).adapt(32, classes=2)).save("lut.json")
    cli(
        "search",
        "run",
        "--data",
        "pets",
        "--effort",
        "quick",
        "--augment",
        "none",
        "--batch-size",
        16,
    )
    cli("search", "train")
    plans = "search-settings", "teacher/train-settings", "train-settings"
    assert {json.loads(Path(f"run/{p}.json").read_text())["settings"]["effort"] for p in plans} == {
        "quick"
    }
