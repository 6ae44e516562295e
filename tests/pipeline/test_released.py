"""What a release promises: its names stay, and its files open. Add to these; never change them."""

import copy
import importlib
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from box_sets import scenes, write_versions
from helpers import ROOT, cli, refused, write_folders, write_parts

from densenas.core import load_model
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.networks.picking import corners_of, logits_of
from densenas.latency import Table
from densenas.latency.tables.table import Entry
from densenas.search import RunImages, SearchSettings, TrainSettings, search, train
from densenas.search.records import SearchPlan
from densenas.train.engine.loop import read_checkpoint
from densenas.train.trainer import Trainer

STORED = ROOT / "tests/stored"
pytestmark = pytest.mark.usefixtures("whole_sample")
# The changelog has the upgrade step for each.
REMOVED_KEYS = {"seen_images", "similar_images", "copied_images", "ladder", "advice"}
NAMES = {
    "core": "Architecture Backbone DensenasError Model Space build_network convert "
    "load_architecture load_model load_space write_space",
    "latency": "BackendCheck BackendSettings Measurement Prediction Table TableDiff Validation "
    "build_table check_backends diff_tables import_table measure plot_validation predict validate "
    "write_csv",
    "search": "Classified Comparison Data DataCheck DerivedFile Evaluation Front SearchResult "
    "SearchSettings TrainResult TrainSettings check_data classify compare data_from_datasets "
    "derive derive_front evaluate fit_space load_data search train "
    "ReadingSettings RunImages",
    "export": "Export export",
    "pipeline": "PipelineResult run write_report",
}


@pytest.mark.parametrize("package", NAMES)
def test_the_public_names_stay(package):
    module = importlib.import_module(f"densenas.{package}")
    for name in NAMES[package].split():
        assert name in module.__all__
        assert callable(getattr(module, name))


def test_files_of_version_1_open_whole():

    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    searched, trained = (
        json.loads(Path("run", n).read_text()) for n in ("search.json", "train.json")
    )
    assert cli("latency", "predict", "run")["predicted_ms"] == pytest.approx(
        searched["predicted_ms"]
    )
    assert cli("search", "eval", "run")["top1"] == pytest.approx(trained["top1"], abs=0.2)
    derived = cli(
        "search",
        "derive",
        "--target-ms",
        searched["target"],
        "--no-measure",
        "--margin",
        0,
        "--force",
    )
    # Its supernet proposes the networks, and today's rule ranks them.
    assert 0.9 * searched["predicted_ms"] < derived["predicted_ms"] <= searched["target"]
    assert "MobileNetV2" in Path(cli("report")["path"]).read_text()
    stored = json.loads(Path("unfinished/search-settings.json").read_text())["settings"]
    stopped_at = read_checkpoint(Path("unfinished/search-checkpoint.pt"))["step"]
    continued = search(
        Table.load("run/lut.json"),
        "sample",
        SearchSettings(**stored),
        "unfinished",
        measure=False,
        margin_percent=0,
    )
    # The checkpoint brings its own rows. Those after it were computed just now.
    fresh = {row["step"]: row["loss"] for row in continued.history if row["step"] > stopped_at}
    released = {row["step"]: row["loss"] for row in searched["history"] if row["step"] > stopped_at}
    assert len(fresh) > 5
    assert fresh == pytest.approx(released, rel=0.02)
    assert continued.history[-1]["step"] == stored["steps"]


def test_a_new_field_changes_the_identity_of_nothing_that_was_stored():
    class LaterEntry(Entry):
        energy_mj: float = 0.0

    class LaterTable(Table):
        note: str = "none"
        entries: dict[str, LaterEntry]

    shutil.copytree(STORED / "v1", ".", dirs_exist_ok=True)
    stored = json.loads(Path("run/lut.json").read_text())
    plan = json.loads(Path("unfinished/search-settings.json").read_text())
    table = LaterTable.load("run/lut.json")
    assert table.content_hash == stored["hash"] == plan["table_hash"]
    search(
        table,
        "sample",
        SearchSettings(**plan["settings"]),
        "unfinished",
        measure=False,
        margin_percent=0,
    )
    assert json.loads(Path("unfinished/lut.json").read_text()) == stored
    for changed in (table.replace(created="later"), table.model_copy(update={"created": "later"})):
        assert changed.content_hash != stored["hash"]


def test_a_run_of_version_1_keeps_its_split_and_its_results(caplog):
    shutil.copytree(STORED / "v1-folders", ".", dirs_exist_ok=True)
    write_folders(Path("pets"), each=20)
    trained = json.loads(Path("run/train.json").read_text())
    assert cli("search", "train", "--data", "pets", "--steps", 30)["history"] == trained["history"]
    assert cli("search", "eval", "run", "--data", "pets")["confusion"] == trained["confusion"]
    assert "may be among them" not in caplog.text
    derived = Path("run/derived/0.03mmacs.result.json")
    # Without the images, which have moved, this can only be the stored answer.
    assert cli("search", "derive", "--target-mmacs", 0.03) == json.loads(derived.read_text())
    tuned = json.loads(Path("fine-tuned/train.json").read_text())
    flags = ["--init", "run", "--data", "pets", "--steps", 3]
    assert cli("search", "train", *flags)["history"] == tuned["history"]
    assert (
        cli("export", "onnx")["sha256"]
        == json.loads(Path("run/model.onnx.json").read_text())["sha256"]
    )

    shutil.copy("pets/cat/00.png", "pets/cat/0.png")
    cli("search", "eval", "run", "--data", "pets")
    assert "may be among them" in caplog.text


@pytest.fixture
def released_0_2():
    """Runs of commit 74cd5bd, with their images, of which each has near duplicates."""
    with tarfile.open(STORED / "v1-pretrained.tar.xz") as archive:
        archive.extractall(filter="data")
    write_parts("parts")
    write_parts("later", seed=1, classes=("good", "bad", "awful"))


def test_a_pretrained_run_of_0_2_keeps_its_split_and_its_crop(released_0_2):
    searched, trained = (
        json.loads(Path("run", n).read_text()) for n in ("search.json", "train.json")
    )
    assert SearchPlan.load("run/search-settings.json").settings.usual_length == (280, 2, 15)
    short = ["--data", "parts", "--steps", 4, "--batch-size", 8]
    flags = ["--lut", "run/lut.json", "--target-ms", searched["target"], *short]
    assert cli("search", "run", *flags, "--settings", '{"candidates": 4}') == searched
    assert_has_all_of(cli("search", "train", *short), trained)
    # That release parted the shots of each part.
    said = refused("search", "eval", "run", "--data", "parts")
    assert f"of the {trained['images']} images to score are copies, near duplicates" in said
    assert cli("search", "eval", "run", "--data", "later")["images"] == 90
    assert cli("search", "derive", "--data", "parts")["architecture"] == searched["architecture"]
    assert "only the centre" in Path(cli("report")["path"]).read_text()
    cli("search", "train", "--init", "run", "--data", "later", "--steps", 2)
    assert load_model("fine-tuned").preprocessing == load_model("run").preprocessing
    assert load_model("run").preprocessing.crop_fraction == 0.875


def test_a_fine_tuning_of_0_2_continues_from_its_checkpoint(released_0_2):
    released = json.loads(Path("unfinished-result.json").read_text())
    settings = TrainSettings(steps=6, batch_size=8)
    result = train(data="later", settings=settings, init="run", out="unfinished")
    assert result.images + result.left_out_images == released["images"]
    assert list(result.recall) == list(released["recall"]) == ["awful", "bad", "good"]
    ours, theirs = ([row["loss"] for row in rows] for rows in (result.history, released["history"]))
    # That release normalised the frozen layers by each batch's own statistics.
    assert ours[0] == theirs[0] and ours == pytest.approx(theirs, rel=0.03)


def test_an_int8_network_of_0_2_opens_without_its_images(released_0_2):
    model = load_model("int8")
    network = RunImages("int8").quantized(model, "unsigned-7-bit")
    graph = build_graph(model.architecture.whole, network.weights, 1, int8=network.quantization)
    assert graph.graph == onnx.load("int8/model.onnx").graph
    assert "The INT8 file model.onnx gets" in Path(cli("report", "int8")["path"]).read_text()


def unpacked(archive_name):
    """This gives the commands that the release ran, and what each printed."""
    with tarfile.open(STORED / archive_name) as archive:
        archive.extractall(filter="data")

    def in_place(record):
        is_of_data = "test_held_out" in record and record["source"]
        return record | ({"source": str(Path(record["source"]).resolve())} if is_of_data else {})

    for path in Path().glob("**/*-settings.json"):  # A run stores the whole path of its images.
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=in_place)))
    printed = json.loads(Path("printed.json").read_text().replace("near twin", "near duplicate"))

    def command(start, end=""):
        [line] = [line for line in printed if line.startswith(start) and line.endswith(end)]
        return line.split(), printed[line]

    return command


@pytest.fixture
def released_0_3():
    """Runs of commit 455238c."""
    write_parts("parts")
    return unpacked("v1-pruning.tar.xz")


def assert_has_all_of(found, released):
    """Later releases may add fields."""
    if isinstance(released, dict):
        for key in released.keys() - REMOVED_KEYS:
            assert_has_all_of(found[key], released[key])
    else:
        assert found == released


def test_finished_commands_of_0_3_print_their_stored_results(released_0_3, monkeypatch):
    starts = ["run ", "search run", "search train groups", "search derive twins"]
    starts += ["search derive groups", "search train net.json"]
    stored = [
        path for path in Path().glob("*/*") if path.suffix in (".safetensors", ".onnx", ".tflite")
    ]
    before = [path.read_bytes() for path in stored]
    with monkeypatch.context() as patch:  # Another processor would give another parity error.
        patch.setattr("densenas.export.source.check_parity", lambda *_: pytest.fail("Again."))
        for words, printed in map(released_0_3, starts):
            assert_has_all_of(cli(*words), printed)
    # These name their own settings, so another processor times them again.
    for words, printed in map(released_0_3, ["export litert", "export onnx"]):
        assert_has_all_of(cli(*words), {k: printed[k] for k in ("sha256", "exported_top1")})
    assert [path.read_bytes() for path in stored] == before


@pytest.mark.parametrize("run", ["twins", "groups"])
def test_a_pruning_run_of_0_3_keeps_its_split_and_gives_other_networks(released_0_3, run):
    words, printed = released_0_3(f"search eval {run}")
    scored = cli(*words)
    assert (scored["images"], scored["confusion"]) == (printed["images"], printed["confusion"])
    target = 0.95 * released_0_3(f"search derive {run}")[1]["target"]
    derived = cli("search", "derive", run, "--target-ms", target, "--data", "parts")
    assert 0.9 * target < derived["predicted_ms"] <= target
    page = Path(cli("report", run)["path"]).read_text()
    assert f"of {printed['images']} test images" in page and "No command is stored" in page


def test_a_killed_training_of_0_3_continues_with_the_released_losses(released_0_3):
    words, released = released_0_3("search train groups")
    assert 0 < read_checkpoint(Path("killed-training/train-checkpoint.pt"))["step"] < 6
    continued = cli("search", "train", "killed-training", *words[3:])
    losses = [row["loss"] for row in continued["history"]]
    assert losses == pytest.approx([row["loss"] for row in released["history"]], rel=1e-3)
    assert continued["images"] == released["images"]


def test_a_search_of_0_3_that_was_killed_in_its_supernets_steps_finishes(released_0_3):
    words, released = released_0_3("search run")
    checkpoint, teacher = (
        Path("killed-search", name)
        for name in ("search-checkpoint.pt", "teacher/model.safetensors")
    )
    tuned = teacher.read_bytes()
    assert 0 < read_checkpoint(checkpoint)["step"] < 6
    found = cli(*words[:-1], "killed-search")
    assert 0.9 * released["target"] < found["predicted_ms"] <= released["target"]
    assert teacher.read_bytes() == tuned and not checkpoint.exists()


def test_an_int8_table_and_file_of_0_3_keep_their_8_bit_weights(released_0_3):
    assert Table.load("int8.json").conditions.int8_form == "unsigned"
    shown, built = cli("latency", "show", "int8.json"), released_0_3("latency build-lut")[1]
    assert shown["range_ms"] == pytest.approx(built["range_ms"])
    model, stored = load_model("int8"), onnx.load("int8/model.onnx").graph
    weights = [t for t in stored.initializer if t.data_type == t.INT8 and len(t.dims) > 1]
    assert max(np.abs(onnx.numpy_helper.to_array(t)).max() for t in weights) == 127
    network = RunImages("int8").quantized(model, "unsigned")
    graph = build_graph(model.architecture.whole, network.weights, 1, int8=network.quantization)
    assert graph.graph == stored
    assert "The INT8 file model.onnx gets" in Path(cli("report", "int8")["path"]).read_text()


def test_a_model_of_0_3_answers_as_before_and_can_be_given_a_good_class(released_0_3):
    words, printed = released_0_3("search train groups")
    image = next(Path("parts").glob("*/*.png"))
    [before] = cli("search", "predict", "groups", image)["predictions"]
    assert before["unknown"] is None is before["passes"]
    assert cli(*words, "--good", "good")["top1"] == printed["top1"]
    [after] = cli("search", "predict", "groups", image)["predictions"]
    assert after["probabilities"] == before["probabilities"]
    assert None not in (after["unknown"], after["passes"])
    assert Path("groups/earlier-1/model.tflite").exists()


@pytest.fixture
def released_0_4():
    """Runs of commit ef7414c. It did not know that Roboflow's versions of a photo are one."""
    write_parts("parts"), write_parts("later", seed=1, classes=("good", "awful"))
    write_versions("boxes", scenes(48))
    return unpacked("v1-detection.tar.xz")


def test_finished_commands_of_0_4_print_their_stored_results(released_0_4):
    stored = [*Path().glob("*/model.safetensors"), *Path().glob("*/*.onnx")]
    before = [path.read_bytes() for path in stored]
    for words, printed in map(released_0_4, ["search train net.json", "search train --init"]):
        assert_has_all_of(cli(*words), printed)
    for words, printed in (released_0_4("export onnx", end) for end in ("parts", "int8.onnx")):
        assert_has_all_of(cli(*words), {k: printed[k] for k in ("sha256", "exported_top1")})
    assert [path.read_bytes() for path in stored] == before


def test_a_detector_of_0_4_keeps_its_weights_and_gets_a_threshold_by_boxes(released_0_4):
    (words, printed), file = released_0_4("run "), Path("detector/model.onnx").read_bytes()
    weights = load_model("detector").network.state_dict()
    assert "was chosen by images" in Path(cli("report", "detector")["path"]).read_text()
    found = cli(*[word.replace("table.json", "detector/lut.json") for word in words])
    assert_has_all_of(found["search"], printed["search"])
    assert_has_all_of(found["train"], {key: printed["train"][key] for key in ("images", "history")})
    model = load_model("detector")
    assert all(weights[name].equal(each) for name, each in model.network.state_dict().items())
    assert model.operating_point.counts_boxes
    assert Path("detector/earlier-1/model.onnx").read_bytes() == file


def peaks(maps):
    """How 0.4 picked boxes from a detector's maps. The changelog has the upgrade step."""
    logits, cells = logits_of(maps), maps.shape[2] * maps.shape[3]
    is_peak = logits == torch.nn.functional.max_pool2d(logits, 3, 1, 1)
    best, places = logits.where(is_peak, -1e4).flatten(1).topk(min(100, logits[0].numel()))
    corners = corners_of(maps).flatten(1, 2).take_along_dim(places[..., None] % cells, 1)
    return torch.cat([corners.clamp(0, 1), torch.stack([best.sigmoid(), places // cells], 2)], 2)


def test_runs_of_0_4_keep_their_splits_their_answers_and_their_pace(released_0_4, monkeypatch):
    words, printed = released_0_4("search eval detector")
    assert cli(*words)["map50"] >= printed["map50"]
    monkeypatch.setattr("densenas.train.tasks.detection.task.pick_boxes", peaks)
    for run, figure in (("detector", "map50"), ("tuned", "top1")):
        words, printed = released_0_4(f"search eval {run}")
        scored = cli(*words)
        assert scored["images"] == printed["images"]
        assert scored[figure] == pytest.approx(printed[figure], abs=0.05)
        assert f"{printed['images']} test images" in Path(cli("report", run)["path"]).read_text()
    words, printed = released_0_4("search predict")
    [ours], [theirs] = cli(*words)["predictions"], printed["predictions"]
    assert (ours["unknown"], ours["passes"]) == (theirs["unknown"], theirs["passes"])
    assert ours["probabilities"] == pytest.approx(theirs["probabilities"], abs=1e-4)
    assert Table.load("paced.json").pace and Table.load("paced.json").conditions.fps == 500
    target = 0.9 * released_0_4("run ")[1]["search"]["target"]
    assert cli("search", "derive", "detector", "--target-ms", target)["predicted_ms"] <= target


def test_a_killed_detector_of_0_4_continues_from_its_checkpoint(released_0_4, monkeypatch):
    """Its further steps see crops in place of mosaics, so they have other losses."""
    words, released = released_0_4("search train detector")
    stored = read_checkpoint(Path("killed/train-checkpoint.pt"))
    steps, began_with = Trainer.steps, []

    def watched(trainer, first):
        began_with.append((first, copy.deepcopy(trainer.network.state_dict())))
        return steps(trainer, first)

    monkeypatch.setattr(Trainer, "steps", watched)
    losses = [row["loss"] for row in cli(*words[:-1], "killed")["history"]]
    [(first, weights)] = began_with
    assert 0 < first == stored["step"] < len(losses) == len(released["history"])
    assert all(weights[name].equal(each) for name, each in stored["task"]["network"].items())
    theirs = [row["loss"] for row in released["history"]]
    assert losses[:first] == pytest.approx(theirs[:first], rel=1e-2) and np.isfinite(losses).all()


def test_no_stored_file_names_a_folder_of_the_machine_that_made_it():
    contents = [path.read_bytes() for path in STORED.rglob("*") if path.is_file()]
    for path in STORED.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            contents += [archive.extractfile(each).read() for each in archive if each.isfile()]
    assert not any(re.search(rb'"/(tmp|home|root|work|Users)/', content) for content in contents)
