"""Images of one part stay on one side of every split, and an accuracy counts parts."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import AUTHORS, cli, invoke, needs_authors, refused, tiny_space, write_parts
from PIL import Image
from scipy.stats import binomtest

from densenas.search import ReadingSettings, load_data
from densenas.search.data import twins
from densenas.search.data.survey import ROW
from densenas.search.data.validation import split_for_search, split_for_training
from densenas.search.engine.scoring import Predictions, score

PATTERN = ReadingSettings(group_pattern=r"(part\d+)_")


def parts_in(images):
    return {re.search(r"part\d+", images.store.title(index))[0] for index in images.indices}


def write_sheet(root, spell=lambda part: part):
    paths = sorted(Path(root).glob("*/*.png"))
    rows = [f"{p},{p.parent.name},{spell(p.stem[4:-2])}" for p in paths]
    Path("sheet.csv").write_text("\n".join(["path,label,Part ID", *rows]))
    return "sheet.csv"


def trained(*flags):
    tiny_space().architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    return invoke("search", "train", "net.json", "--steps", 2, *flags)


@pytest.mark.parametrize("reading", [PATTERN, None], ids=["named", "twins"])
def test_no_split_parts_a_group_and_the_validation_images_are_one_draw(reading):
    data = load_data(write_parts("d", 150), reading)
    searched, judging = split_for_search(data.train, 0.15)
    final, kept_back = split_for_training(data.train, None)
    for one, other in ((data.train, data.test), (searched, judging), (final, kept_back)):
        assert not parts_in(one) & parts_in(other)
    assert parts_in(kept_back) <= parts_in(judging)
    assert 0.07 < len(data.test) / 450 < 0.25
    assert data.test.group_count == len(data.test) // 3


def test_a_group_keeps_its_side_when_others_and_its_own_images_come_and_go():
    before = load_data(write_parts("d", 100), PATTERN)
    write_parts("d", 40, seed=1)
    for path in [*Path("d").glob("*/*_0.png"), *Path("d").glob("*/part000?_*")]:
        path.unlink(missing_ok=True)
    after = load_data("d", PATTERN)
    staying = parts_in(before.unsplit) & parts_in(after.unsplit)
    assert parts_in(before.test) & staying == parts_in(after.test) & staying != set()


@pytest.mark.parametrize("spell", [lambda p: str(int(p)), lambda p: f" {int(p)}.0"])
def test_a_column_gives_the_same_split_after_a_spreadsheet_has_saved_it(spell):
    reading, root = ReadingSettings(group_column="part id"), write_parts("d", 60)
    clean = parts_in(load_data(write_sheet(root), reading).test)
    assert parts_in(load_data(write_sheet(root, spell), reading).test) == clean


def test_parquet_has_groups_too():
    paths = sorted(write_parts("d", 60).glob("*/*"))
    columns = {
        "image": [{"bytes": p.read_bytes(), "path": p.name} for p in paths],
        "label": [p.parent.name for p in paths],
        "part": [p.stem[:-2] for p in paths],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "d.parquet")
    for reading in (PATTERN, ReadingSettings(group_column="part")):
        test = load_data("d.parquet", reading).test
        assert {paths[i].stem[:-2] for i in test.indices} == parts_in(load_data("d", PATTERN).test)


def test_mistakes_in_the_flags_are_named():
    check = ["data", "check", write_parts("d", 20)]
    assert "no regular expression" in refused(*check, "--group-pattern", "(")
    assert "fewer than two groups" in refused(*check, "--group-pattern", "tile")
    assert "no sheet" in refused(*check, "--group-column", "tile")
    assert "not both" in refused(*check, "--group-column", "a", "--group-pattern", "b")
    assert "no group for 30" in invoke(*check, "--group-pattern", r"part000\d").stderr
    assert "no column 'tile'" in refused(
        "data", "check", write_sheet("d"), "--group-column", "tile"
    )
    assert "no paths or columns" in refused("data", "check", "sample", "--group-pattern", "a")


@pytest.mark.parametrize("parted", [4, 30])
def test_a_users_split_is_warned_of_and_the_flags_mend_it(parted):
    write_parts("d/train", 40)
    write_parts("d/test", 4, seed=1)
    for path in sorted(Path("d/train").glob("*/*_1.png"), key=lambda p: p.name)[:parted]:
        path.rename(Path("d/test", path.parent.name, path.name))
    assert cli("data", "check", "d")["similar_images"] == parted
    for said in (trained("--data", "d").stderr, Path(cli("report")["path"]).read_text()):
        assert f"{parted} of the {parted + 12} test images have a near twin" in said
        assert "accuracy is too high" in said and "--group-pattern" in said
    assert "near twin" in invoke("search", "eval").stderr

    checked = cli("data", "check", "d", "--group-pattern", r"part\d+")
    assert checked["similar_images"] == 0 and "share a group" in checked["warnings"][0]
    assert checked["test_held_out"] == (parted == 30)
    flags = ["--data", "d", "--group-pattern", r"part\d+"]
    assert "twin" not in trained(*flags, "--out", "grouped").stderr
    assert "different images" in trained(*flags).stderr


def test_a_fixed_cameras_frames_are_split_and_said_to_be_twins():
    scene = np.array(Image.open(write_parts("scene", 1) / "good/part0000_0.png"))
    rng = np.random.default_rng(0)
    for number in range(120):
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        frame = (scene + rng.normal(0, 6, scene.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(f"d/{number % 2}/{number}.png")
    checked = cli("data", "check", "d")
    assert checked["similar_images"] == checked["test_images"] > 5
    assert "could not be kept apart" in checked["warnings"][0]


def test_twins_are_found_in_a_large_class_without_comparing_all_pairs():
    rng, rows = np.random.default_rng(0), np.zeros(6000, ROW)
    rows["texture"] = np.repeat(rng.normal(0, 25, (3000, 400)), 2, 0) + rng.normal(
        0, 5, (6000, 400)
    )
    groups = twins.twin_groups(rows, np.zeros(6000, np.int64))
    assert np.mean(groups[::2] == groups[1::2]) > 0.99
    assert np.bincount(groups).max() == 2


def test_the_interval_of_six_shots_of_each_part_is_that_of_one():
    right = np.repeat(np.arange(20) < 17, 6)
    guesses = np.column_stack([~right, right]).astype(np.int64)
    predictions = Predictions(np.arange(120), np.zeros(120, np.int64), guesses, np.ones(120), 0)
    scores = score(predictions, ("a", "b"), np.arange(120) // 6)
    expected = binomtest(17, 20).proportion_ci(method="wilson")
    assert scores.top1_interval == pytest.approx([100 * end for end in expected], abs=1e-4)
    assert scores.groups == 20


def test_a_few_validation_images_are_no_finding():
    trained("--data", write_parts("d", 60))
    assert 0 < json.loads(Path("run/train.json").read_text())["validation_groups"] < 15
    page = Path(cli("report")["path"]).read_text()
    assert "too few to calibrate" in page and "Confidence is calibrated" not in page
    said = invoke("export", "onnx", "--backend", "onnxruntime", "--precision", "int8").stderr
    assert "too few validation images" in said and "INT8 loses 0" not in said


def test_labels_that_list_several_classes_are_warned_of():
    write_parts("d", 30, classes=("a", "b", "a;b"))
    shutil.copytree("d/a", "d/a, b")
    shutil.copytree("d/b", "d/salt, coarse")
    assert "at once: 'a, b', 'a;b'. " in cli("data", "check", "d")["warnings"][0]


@needs_authors
def test_most_shots_of_a_real_tile_are_found_to_be_twins():
    named = load_data(AUTHORS / "tiles/now.csv", ReadingSettings(group_column="tile")).unsplit
    found = load_data(AUTHORS / "tiles/now.csv").unsplit.groups
    same = np.triu(named.named_groups[:, None] == named.named_groups, 1)
    assert (found[:, None] == found)[same].mean() > 0.85
