"""Unknown images and an operating point, from a training to every file and example."""

import base64
import csv
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, build_example, cli, invoke, refused, tiny_space
from PIL import Image

from densenas.core import load_model
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.novelty import Novelty
from densenas.export import export
from densenas.latency import BackendSettings
from densenas.search import ReadingSettings, RunImages, classify, load_data
from densenas.train.tasks.classification.heat_maps import heat

TRAINING = "--steps", 150, "--batch-size", 16, "--augment", "none"
GROUPS = "--group-pattern", r"(lot\d+)_"


def part(rng, spot=None):
    """A brown weave, perhaps with a bright spot at that row and column."""
    pixels = np.kron(rng.uniform(60, 140, (8, 8, 1)), np.ones((4, 4, 1))) * (1, 0.8, 0.5)
    if spot is not None:
        pixels[spot[0] : spot[0] + 6, spot[1] : spot[1] + 6] = 255
    return Image.fromarray(np.uint8(pixels))


def write_lots(root, lots):
    rng = np.random.default_rng(lots[0])
    for name in ("ok", "spot"):
        Path(root, name).mkdir(parents=True)
        for lot in lots:
            image = part(rng, rng.integers(0, 26, 2) if name == "spot" else None)
            image.save(Path(root, name, f"lot{lot}_{name}.png"))


def write_junk():
    rng = np.random.default_rng(0)
    frames = [np.full((32, 32, 3), level) for level in (0, 100, 255)]
    for number, frame in enumerate([*frames, rng.integers(0, 256, (32, 32, 3))]):
        Image.fromarray(np.uint8(frame)).save(f"junk{number}.png")
    return sorted(map(str, Path().glob("junk*.png")))


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("line")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        torch.set_num_threads(1)
        write_lots("d", range(200))
        layers = [(1, ["mbconv_k3_t1"]), (3, ["mbconv_k5_t2"])]
        tiny_space(channels=3, input_size=32).architecture(layers).save("net.json")
        flags = "--data", "d", *GROUPS, "--good", "OK", "--max-missed", 10
        return folder, cli("search", "train", "net.json", *flags, *TRAINING)


@pytest.fixture
def result(trained_once, tmp_path):
    shutil.copytree(trained_once[0], tmp_path, dirs_exist_ok=True)
    return trained_once[1]


def test_the_rates_are_those_of_predict_and_junk_never_passes(result):
    point = result["inspection"]["operating_point"]
    assert point["good"] == "ok" and point["defects"] >= point["needed_defects"] == 29
    scores = cli("search", "eval", "--csv", "rows.csv")
    rows = [*csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines())]
    answers = classify("run", [Path("d", row["image"]) for row in rows])
    assert [one.passes for one in answers] == [row["passes"] == "1" for row in rows]
    good, passes = np.array([(r["label"] == "ok", r["passes"] == "1") for r in rows]).T
    counted = passes[~good].mean(), 1 - passes[good].mean(), np.mean([a.unknown for a in answers])
    for found in (result, scores):
        rates = [found[f"{key}_percent"] for key in ("missed", "false_alarm", "unknown")]
        assert rates == pytest.approx(100 * np.array(counted)) and max(rates) < 15
    junk = cli("search", "predict", "run", *write_junk())["predictions"]
    assert all(one["unknown"] and one["passes"] is False for one in junk)
    page = Path(cli("report")["path"]).read_text()
    assert "with 95% confidence" in page and f"<td>{result['by_group'][0]['name']}</td>" in page
    assert sum(one["images"] for one in result["by_group"]) == result["images"]


@pytest.mark.parametrize(
    "flags", [["onnx"], ["onnx", "--bgr", "--precision", "int8"], ["litert", "--precision", "int8"]]
)
def test_files_and_examples_give_the_same_verdicts(result, flags):
    if "litert" in flags:
        pytest.importorskip("ai_edge_litert")
    exported = cli("export", *flags)
    for key in ("missed_percent", "false_alarm_percent", "unknown_percent"):
        assert exported[f"exported_{key}"] == pytest.approx(result[key], abs=7 * len(flags[1:2]))
    file, images = (
        Path(exported["path"]),
        [*write_junk(), "d/ok/lot0_ok.png", "d/spot/lot0_spot.png"],
    )
    folder = file.with_name(f"{file.stem}-example")
    commands = [[sys.executable, *folder.glob("*.py")]]
    if flags == ["onnx"]:
        outputs = onnxruntime.InferenceSession(file).get_outputs()
        assert [(one.name, one.shape) for one in outputs] == [
            ("logits", [1, 2]),
            ("novelty", [1, 1]),
        ]
        assert cli("search", "eval", file)["missed_percent"] == result["missed_percent"]
        commands += [[program, file] for program in [build_example(folder)] if program]
    for command in commands:
        lines = subprocess.check_output([*command, *images], text=True).splitlines()
        verdicts = [line.split()[2:] for line in lines]
        assert verdicts[:5] == [["unknown", "reject"]] * 4 + [["pass"]] and "reject" in verdicts[5]


def test_a_wrong_second_output_is_not_written(result, monkeypatch):
    monkeypatch.setattr("densenas.core.networks.novelty.Novelty.forward", lambda _, x: x[:, 0] * 0)
    assert "differs from torch" in refused("export", "onnx")


MEDIAPIPE = """
import json, sys
import mediapipe as mp
vision = mp.tasks.vision
options = vision.ImageClassifierOptions(mp.tasks.BaseOptions(model_asset_path=sys.argv[1]))
with vision.ImageClassifier.create_from_options(options) as classifier:
    for path in sys.argv[2:]:
        heads = classifier.classify(mp.Image.create_from_file(path)).classifications
        print(json.dumps({c.category_name: c.score for head in heads for c in head.categories}))
"""


@pytest.mark.parametrize("input_type", ["float", "uint8"])
def test_mediapipe_and_the_signature_give_our_answers(result, input_type):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    settings, images = BackendSettings(backend="litert"), ["d/spot/lot1_spot.png", write_junk()[0]]
    how = {"input_type": input_type, "measure": False, "images": RunImages("run")}
    file = export("litert", "run", settings=settings, **how).path
    first = "logits" if input_type == "float" else "probabilities"
    [signature] = interpreter.Interpreter(file).get_signature_list().values()
    assert signature == {"inputs": ["images"], "outputs": sorted([first, "novelty"])}
    # MediaPipe reports its use to its makers, so it only runs without a network.
    offline, folder = ["unshare", "--user", "--net"], ROOT / ".venv/mediapipe"
    if not folder.exists() or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("this needs MediaPipe from `make test`, and a namespace without a network")
    command = [*offline, sys.executable, "-c", MEDIAPIPE, file, *images]
    said = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": folder})
    for line, ours in zip(said.splitlines(), classify("run", images), strict=True):
        found = json.loads(line)
        assert (found.pop("unknown") > 1) == ours.unknown
        if input_type == "float":
            found = {k: np.exp(v / load_model("run").temperature) for k, v in found.items()}
        shares = {name: value / sum(found.values()) for name, value in found.items()}
        assert shares == pytest.approx(ours.probabilities, abs=1e-3)


def test_another_goal_keeps_the_weights_and_says_what_it_cannot_promise(result):
    cli("export", "onnx")
    weights = load_model("run").network.state_dict()
    assert "too few defects" not in invoke("search", "train", *TRAINING).stderr
    assert Path("run/model.onnx").exists()
    said = invoke("search", "train", *TRAINING, "--max-missed", 1).stderr
    assert "too few defects to promise" in said and "it takes 299" in said
    model = load_model("run")
    assert model.operating_point.good == "ok" and model.operating_point.reject_from <= 0.5
    assert all(map(torch.equal, weights.values(), model.network.state_dict().values()))
    assert Path("run/earlier-1/model.onnx").exists() and not Path("run/model.onnx").exists()
    assert "one of 'ok', 'spot'" in refused("search", "eval", "--good", "fine")
    assert "needs the good class" in refused(
        "run", "--data", "d", "--max-missed", 5, "--out", "new"
    )
    assert model.at_size(48).novelty is None


def test_a_fine_tuning_keeps_the_goal_and_scores_the_earlier_model(result):
    write_lots("later", range(300, 340))
    for path in Path("later").glob("*/*"):  # Another lamp.
        Image.fromarray(np.asarray(Image.open(path))[..., ::-1]).save(path)
    assert (
        "are unlike the training images, where"
        in invoke("search", "eval", "--data", "later").stderr
    )
    tuned = cli("search", "train", "--init", "run", "--data", "later", "--steps", 40)
    assert tuned["inspection"]["operating_point"]["max_missed_percent"] == 10
    cli("search", "eval", "fine-tuned", "--csv", "rows.csv")
    rows = [*csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines())]
    names = [row["image"].partition(" (earlier)") for row in rows]
    before = classify("run", [Path("d" if mark else "later", name) for name, mark, _ in names])
    right = [one.label == row["label"] for one, row in zip(before, rows, strict=True)]
    assert tuned["init_top1"] == pytest.approx(100 * np.mean(right))
    assert tuned["unknown_percent"] < 25


def test_the_heat_lies_on_the_spot_and_mistakes_show_it(result):
    model, rng = load_model("run"), np.random.default_rng(0)
    for spot in ((2, 22), (20, 4)):
        hottest = divmod(int(heat(model, part(rng, spot), seen=1, rather_than=0).argmax()), 32)
        assert np.abs(np.subtract(hottest, spot) - 3).max() <= 5
    Path("d/test/ok").mkdir(parents=True), Path("d/train").mkdir()
    for name in ("ok", "spot"):
        Path("d", name).rename(Path("d/train", name))
    part(rng, (9, 9)).resize((640, 640)).save("d/test/ok/mislabelled.png")
    cli("search", "train", "--init", "run", "--data", "d", "--steps", 1, "--lr", 1e-6)
    [mistake] = json.loads(Path("fine-tuned/mistakes.json").read_text())["confident"]
    picture, heated = (
        Image.open(io.BytesIO(base64.b64decode(mistake[key]))) for key in ("thumbnail", "heat_map")
    )
    assert picture.size == (512, 512) and np.ptp(np.asarray(heated), axis=2).max() > 100


def test_a_flat_frame_never_passes_even_if_the_novelty_lets_it_through(result):
    model = load_model("run")
    blind = Novelty(0 * model.novelty.weight, 0 * model.novelty.bias)
    lax = model.operating_point.replace(reject_from=1.0)
    replace(model, novelty=blind, operating_point=lax).save("blind.safetensors")
    Path("flat/ok").mkdir(parents=True), Path("flat/spot").mkdir()
    rng = np.random.default_rng(0)
    for number, colour in enumerate([(0, 0, 0), (250, 250, 250), (90, 70, 40), (0, 0, 200)]):
        pixels = np.uint8(colour + rng.integers(4, size=(32, 32, 3)))
        Image.fromarray(pixels).save(f"flat/{('ok', 'spot')[number % 2]}/{number}.png")
    images = [*map(str, Path("flat").glob("*/*")), "d/ok/lot0_ok.png"]
    assert [one.passes for one in classify("blind.safetensors", images)] == [False] * 4 + [True]
    file = cli("export", "onnx", "blind.safetensors", "--bgr")["path"]
    [folder] = Path().glob("blind*-example")
    commands = [[sys.executable, folder / "classify.py"]]
    for command in commands + [[program, file] for program in [build_example(folder)] if program]:
        lines = subprocess.check_output([*command, *images], text=True).splitlines()
        assert [line.split()[2:] for line in lines] == [["unknown", "reject"]] * 4 + [["pass"]]


@pytest.mark.parametrize("flags", [["--precision", "int8"], ["--input-size", 24]])
def test_a_file_that_answers_otherwise_gets_a_threshold_of_its_own(result, flags):
    """On the validation images, it misses no more than the limit of 10% allows."""
    exported = cli("export", "onnx", *flags)
    point, own = exported["operating_point"], result["inspection"]["operating_point"]
    assert (point["good"], point["max_missed_percent"]) == ("ok", 10)
    assert point["defects"] == own["defects"] and exported["exported_missed_percent"] <= 10
    model, data = load_model("run"), load_data("d", ReadingSettings(group_pattern=GROUPS[1]))
    held = data.train.where(~data.train.among(model.trained_on) & (data.train.labels == 1))
    images = [Path("d", held.store.title(index)) for index in held.indices]
    [example] = Path().rglob("*-example/classify.py")
    said = subprocess.check_output([sys.executable, example, *images], text=True)
    assert said.count("reject") >= 0.9 * len(images) >= 0.9 * own["defects"]
    stored = onnxruntime.InferenceSession(exported["path"]).get_modelmeta().custom_metadata_map
    assert json.loads(stored["operating_point"]) == point


def test_int8_chooses_its_threshold_on_its_own_scores(result, monkeypatch):
    real = Int8Network.forward
    shift = torch.tensor([6.0, 0.0])  # Every part now looks better.
    monkeypatch.setattr(Int8Network, "forward", lambda *given: real(*given) + shift)
    monkeypatch.setattr("densenas.train.quantization._MAX_LOSS_POINTS", 100)
    monkeypatch.setattr("densenas.train.quantization._RECOVERABLE_POINTS", 100)
    model = load_model("run")
    for _ in range(2):  # The run keeps it.
        point = RunImages("run").quantized(model, "unsigned-7-bit").operating_point
        assert point.is_promised and point.reject_from < model.operating_point.reject_from - 0.1


def test_a_fine_tuning_knows_its_classes_in_another_case_and_keeps_its_goal(result):
    write_lots("later", range(300, 340))
    Path("later/ok").rename("later/OK"), Path("later/spot").rename("later/Spot")
    tuned = cli("search", "train", "--init", "run", "--data", "later", "--steps", 2)
    assert load_model("fine-tuned").class_names == ("ok", "spot")
    point = tuned["inspection"]["operating_point"]
    assert (point["good"], point["max_missed_percent"]) == ("ok", 10)
    assert cli("search", "eval", "fine-tuned")["confusion"] == tuned["confusion"]
