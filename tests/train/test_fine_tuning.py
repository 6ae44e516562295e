"""A finished run meets other images, and its networks go on to other folders."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, invoke, made_up_table, refused, small_parent, tiny_space, write_parts
from PIL import Image

from densenas.core import DensenasError, load_model, load_space
from densenas.data.sets.validation import split_for_training
from densenas.search import TrainSettings, classify, load_data, train

SHORT = ["--steps", 3, "--batch-size", 8]
RECIPE = ["--augment", "none", "--mirror", "up-down", "--balance", "--crop", 0.9]


@pytest.fixture(scope="module")
def searched_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("DENSENAS_CACHE", str(folder / "cache"))
        torch.set_num_threads(1)
        space = load_space(small_parent()).at_sizes([32]).adapt(classes=2)
        (table := made_up_table(space)).save("table.json")
        flags = ["--lut", "table.json", "--target-ms", 0.8 * table.total_ms(space.parent())]
        flags += ["--data", write_parts("now", 80), "--settings", '{"candidates": 3}']
        cli("search", "run", *flags, *RECIPE, *SHORT)
        cli("search", "train", *SHORT, "--settings", '{"label_smoothing": 0.05}')
    return folder


@pytest.fixture
def searched(searched_folder, tmp_path):
    """In the test's folder: `run`, from a pretrained space, and its images in `now`."""
    shutil.copytree(searched_folder, tmp_path, dirs_exist_ok=True)
    return json.loads(Path("run/search.json").read_text())


def plain_run(*flags):
    tiny_space(channels=3).architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    flags = ["--data", write_parts("now", 60), "--steps", 60, "--batch-size", 16, *flags]
    return cli("search", "train", "net.json", *flags)


def follow(result):
    """Runs the step that a command printed, and gives that one's result."""
    assert result.exit_code == 0, result.stderr
    words = shlex.split(result.stderr.rpartition("Next: ")[2].removeprefix("densenas "))
    after = invoke(*words)
    assert after.exit_code == 0, after.stderr
    return after


def assert_keeps_the_run(folder, target):
    settings = json.loads(Path(folder, "train-settings.json").read_text())["settings"]
    kept = [settings[key] for key in ("augment", "mirror", "balance", "label_smoothing")]
    assert kept == ["none", "up-down", True, 0.05]
    assert load_model(folder).preprocessing == load_model("run").preprocessing
    assert Path(folder, "lut.json").read_bytes() == Path("run/lut.json").read_bytes()
    assert cli("latency", "measure", folder)["target_ms"] == pytest.approx(target)
    assert "The budget is not confirmed" in Path(cli("report", folder)["path"]).read_text()


def test_no_stage_trains_on_what_the_report_calls_kept_out(searched):
    result, data = json.loads(Path("run/train.json").read_text()), load_data("now")
    kept_out = split_for_training(data.train, None)[1]
    assert len(kept_out) == result["validation_images"] > 0
    for model in ("run", "run/teacher"):
        assert not kept_out.among(load_model(model).trained_on).any()


def test_fine_tuning_keeps_the_recipe_the_budget_and_the_class_numbers(searched):
    write_parts("later", 30, seed=1, classes=("awful", "good"))
    flags = ["search", "train", "--init", "run", "--data", "later", "--steps", 2, "--lr", 1e-12]
    assert "earlier images are trained on too" in invoke(*flags).stderr
    assert_keeps_the_run("fine-tuned", searched["target"])
    old, new = load_model("run"), load_model("fine-tuned")
    assert new.class_names == (*old.class_names, "awful")
    torch.testing.assert_close(new.network[-1].linear.weight[:2], old.network[-1].linear.weight)
    assert cli("search", "eval", "fine-tuned")["confusion"] == cli(*flags)["confusion"]


def test_the_classes_that_new_images_lack_come_from_the_runs_before():
    first, short = plain_run(), ["--steps", 60, "--batch-size", 16]
    write_parts("later", 40, seed=1, classes=("good", "awful", "odd"))
    shutil.rmtree("later/awful")
    tuned = cli("search", "train", "--init", "run", "--data", "later", "--forget", *short)
    assert tuned["counts"]["bad"] == first["counts"]["bad"] and tuned["recall"]["bad"] == 100
    write_parts("last", 40, seed=2, classes=("good", "awful", "odd"))
    shutil.rmtree("last/awful")
    again = ["search", "train", "--init", "fine-tuned", "--data", "last", "--steps", 2]
    again += ["--forget", "--out"]
    assert cli(*again, "third")["counts"]["bad"] == first["counts"]["bad"]
    assert cli("export", "onnx", "third")["scored_on"]["own"]
    shutil.rmtree("now")
    assert "lack the model's classes 'bad'" in refused(*again, "fourth")


@pytest.mark.parametrize("out", [[], ["--out", "elsewhere/lean.json"]])
def test_a_derived_network_keeps_them_too_by_the_steps_that_are_printed(searched, out):
    target = round(0.9 * searched["target"], 3)
    trained = follow(invoke("search", "derive", "--target-ms", target, *out))
    folder = "elsewhere/lean" if out else f"run/derived/{target:g}ms"
    assert_keeps_the_run(folder, target)
    assert json.loads(Path(folder, "train-settings.json").read_text())["teacher_identity"]
    follow(follow(trained))


def test_an_architecture_without_its_weights_says_so(searched):
    shutil.copy("run/arch.json", "alone.json")
    said = invoke("search", "train", "alone.json", "--data", "now", *SHORT, "--out", "b").stderr
    assert "alone.safetensors does not hold the weights" in said


def test_old_and_new_images_in_one_folder_are_tested_on_unseen_parts():
    plain_run()
    for path in Path("now").glob("*/*"):
        Path("both", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("both", path.parent.name, f"old-{path.name}"))
    write_parts("both", 40, seed=1)
    result = cli("search", "train", "--init", "run", "--data", "both", "--steps", 2)
    assert "leaked_images" not in result
    assert cli("search", "eval", "fine-tuned")["images"] == result["images"]


def test_python_fine_tunes_as_the_command_does():
    plain_run()
    cli("search", "train", "--init", "run", "--data", "now", "--steps", 2)
    train(data="now", settings=TrainSettings(steps=2), init="run", out="python")
    assert len({Path(f, "model.safetensors").read_bytes() for f in ("python", "fine-tuned")}) == 1
    assert json.loads(Path("python/train-settings.json").read_text())["settings"]["lr"] == 0.03


def test_adamw_from_scratch_gets_the_whole_schedule():
    assert TrainSettings(optimizer="adamw").total_steps(100) == 9000
    assert TrainSettings.preset("pretrained").total_steps(100) == 600


def test_eval_scores_every_image_that_was_not_trained_on():
    result = plain_run()
    assert cli("search", "eval")["images"] == result["images"]
    write_parts("later", 30, seed=1, classes=("good", "bad", "awful"))
    scores = cli("search", "eval", "run", "--data", "later", "--csv", "p.csv")
    assert (scores["images"], scores["unknown_classes"]) == (90, {"awful": 30})
    assert scores["top1"] == pytest.approx(200 / 3) and scores["recall"]["awful"] == 0
    assert len(Path("p.csv").read_text().splitlines()) == 91
    said = invoke("search", "eval", "run", "--data", "later").stderr
    assert "lacks the classes 'awful', so their 30 images" in said and "gets 100.0%" in said
    shutil.copytree("now", "later", dirs_exist_ok=True)
    unseen = 90 + result["images"] + result["validation_images"]
    scores = cli("search", "eval", "run", "--data", "later")
    assert (scores["images"], scores["left_out_images"]) == (unseen, 270 - unseen)


def test_a_files_accuracy_and_its_calibration_belong_to_their_images():
    assert plain_run()["top1"] == 100
    write_parts("swapped", 30, seed=1, classes=("bad", "good"))
    assert cli("export", "onnx")["exported_top1"] == 100
    assert cli("export", "onnx", "--data", "swapped")["exported_top1"] == 0
    assert "model.onnx gets" not in Path(cli("report")["path"]).read_text()
    assert cli("export", "onnx", "--data", "sample")["exported_top1"] is None
    assert cli("export", "onnx")["exported_top1"] == 100

    int8 = ["export", "onnx", "--backend", "onnxruntime", "--precision", "int8", "--out"]
    own, other = cli(*int8, "a.onnx"), cli(*int8, "b.onnx", "--data", "swapped")
    assert own["sha256"] != other["sha256"] and other["exported_top1"] < 10
    shutil.rmtree("now")
    assert cli(*int8, "c.onnx")["sha256"] == own["sha256"]


def test_a_run_without_a_table_reports_its_measurement_and_is_exported_again():
    plain_run()
    measured = cli("export", "onnx")["measured_ms"]
    page = Path(cli("report")["path"]).read_text()
    assert "not measured" not in page and f"{measured:.4g}" in page
    follow(invoke("search", "train", "--steps", 2, "--force"))
    follow_up = invoke("data", "check", "now").stderr
    assert follow_up.endswith("--data now --out run-2\n")


def test_predict_takes_folders_and_classify_takes_images_in_memory():
    plain_run()
    answers = cli("search", "predict", "run", "now/bad", "now/good/part0000_0.png")["predictions"]
    assert [a["label"] for a in answers] == ["bad"] * 90 + ["good"]
    image = Image.open(path := answers[0]["image"])
    pixels = np.array(image)
    forms = [image, pixels, pixels / 255, torch.tensor(pixels).permute(2, 0, 1), Path(path)]
    for given in (forms, *forms, np.stack([pixels] * 2)):
        for answer in classify("run", given):
            assert answer.probabilities == pytest.approx(answers[0]["probabilities"], abs=1e-6)
    with pytest.raises(DensenasError, match="normalising"):
        classify("run", pixels - 100.0)
    Path("empty").mkdir()
    assert "holds no images" in refused("search", "predict", "run", "empty")


def test_a_fine_tuning_keeps_training_on_the_earlier_images_and_scores_both_sets():
    """A second camera shows the classes in other colours, of which one was the other class's."""
    first, short = plain_run(), ["--steps", 150, "--batch-size", 16]
    write_parts("later", 60, seed=1, classes=("unused", "good", "bad"))
    shutil.rmtree("later/unused")
    for path in Path("later").glob("*/*"):  # Darker, so that the two cameras can be told apart.
        Image.open(path).point(lambda level: level // 3).save(path)
    command = ["search", "train", "--init", "run", "--data", "later", *short, "--out"]
    tuned = cli(*command, "both")
    new, earlier = tuned["by_set"]
    assert (earlier["images"], earlier["before_percent"]) == (first["images"], first["top1"])
    assert new["images"] + earlier["images"] == tuned["images"]
    assert earlier["percent"] > 90 and new["percent"] > new["before_percent"]
    assert cli(*command, "both") == tuned
    assert "earlier test images" in Path(cli("report", "both")["path"]).read_text()
    assert "by_set" not in cli(*command, "forgetful", "--forget")
    assert cli("search", "eval", "forgetful", "--data", "now")["top1"] < 70
    shutil.rmtree("now")
    assert "--forget" in refused(*command, "third")
    assert cli("search", "eval", "both")["images"] == new["images"]
