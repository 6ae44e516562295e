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

from densenas.core import load_model
from densenas.data.files.stores import FileStore
from densenas.data.grouping import near_duplicates as twins
from densenas.data.grouping.splits import enough_to_test
from densenas.data.grouping.survey import ROW
from densenas.data.sets.images import Images
from densenas.data.sets.leakage import Seen
from densenas.data.sets.validation import split_for_search, split_for_training
from densenas.search import ReadingSettings, load_data
from densenas.train.tasks.classification.scores import Predictions, score
from densenas.train.tasks.intervals import interval_percent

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
def test_twins_in_a_users_split_are_left_out_or_refused_and_the_flags_mend_it(parted):
    write_parts("d/train", 40)
    write_parts("d/test", 4, seed=1)
    for path in sorted(Path("d/train").glob("*/*_1.png"), key=lambda p: p.name)[:parted]:
        path.rename(Path("d/test", path.parent.name, path.name))
    flags = ["--data", "d", "--group-pattern", r"part\d+"]
    if parted == 30:
        searching = invoke("search", "run", "--macs", "--space", "small", "--data", "d")
        for said in (
            refused("data", "check", "d"),
            trained("--data", "d").stderr,
            searching.stderr,
        ):
            assert "30 of the 42 images to score are copies, near duplicates" in said
        assert not Path("run/model.safetensors").exists()
    else:
        assert cli("data", "check", "d")["similar_images"] == 4
        texts = [trained("--data", "d").stderr, Path(cli("report")["path"]).read_text()]
        texts += [invoke("search", "eval").stderr, invoke("export", "onnx").stderr]
        assert all("4 of the 16 test images are left out" in said for said in texts)
        assert cli("search", "eval")["images"] == cli("export", "onnx")["scored_on"]["images"] == 12
        assert "different images" in trained(*flags).stderr

    checked = cli("data", "check", *flags)
    assert checked["similar_images"] == 0 and "share a group" in checked["warnings"][0]
    assert checked["test_held_out"] == (parted == 30)
    assert "twin" not in trained(*flags, "--out", "grouped").stderr


def write_fixed_camera(parts, shots):
    """Each part differs faintly from the scene, and its shots by less."""
    scene = np.array(Image.open(write_parts("scene", 1) / "good/part0000_0.png"))
    rng = np.random.default_rng(0)
    for part in range(parts):
        Path(f"d/{part % 2}").mkdir(parents=True, exist_ok=True)
        own = scene + np.kron(rng.normal(0, 4, (12, 16, 1)), np.ones((6, 6, 1)))
        for shot in range(shots):
            frame = (own + rng.normal(0, 1, scene.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(frame).save(f"d/{part % 2}/part{part}_{shot}.png")


@pytest.mark.parametrize(("parts", "shots"), [(120, 1), (40, 3), (12, 25)])
def test_a_fixed_cameras_frames_are_only_twins_if_they_show_one_part(parts, shots):
    write_fixed_camera(parts, shots)
    data = load_data("d")
    assert data.unsplit.group_count == parts and not parts_in(data.train) & parts_in(data.test)
    assert cli("data", "check", "d")["similar_images"] == 0


def test_a_video_that_drifts_is_cut_into_pieces_and_their_edges_are_not_scored():
    rng = np.random.default_rng(0)
    for label in "ab":
        strip = Image.fromarray(rng.integers(0, 256, (8, 80), np.uint8)).resize((640, 64), 3)
        Path("d", label).mkdir(parents=True)
        for frame in range(400):
            strip.crop((frame, 0, frame + 64, 64)).save(f"d/{label}/{frame}.png")
    data = load_data("d")
    scored = Seen.of(data.train).new_among(data.test)
    assert len(scored) > len(data.test) / 2 > 30
    assert np.abs(frames_in(scored)[:, None] - frames_in(data.train)).min() > 1


def frames_in(images):
    return 1000 * images.labels + [int(Path(images.store.title(n)).stem) for n in images.indices]


def test_twins_are_found_in_a_large_set_without_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr(twins, "_ALL_PAIRS_OF_SET", 100)
    rng, rows, labels = np.random.default_rng(0), np.zeros(4000, ROW), np.zeros(4000, np.int64)
    rows["size"], rows["digest"] = 64, np.arange(4000).astype("S6")
    rows["texture"] = np.repeat(rng.normal(0, 25, (2000, 400)), 2, 0) + rng.normal(
        0, 5, (4000, 400)
    )
    groups = twins.near_duplicate_groups(
        rows, reach := twins.reaches(rows, labels), labels, np.arange(len(rows))
    )
    assert np.mean(groups[::2] == groups[1::2]) > 0.99
    assert np.bincount(groups).max() == 2
    found = twins.within_reach(rows["texture"][1::2], rows["texture"][:3000:2], reach[:3000:2])
    assert found[:1500].mean() > 0.99 and not found[1500:].any()


def test_a_name_on_a_parts_first_row_only_gives_the_same_split():
    reading, root = ReadingSettings(group_column="part id"), write_parts("d", 60)
    clean, header, *rows = (
        load_data(write_sheet(root), reading),
        *Path("sheet.csv").read_text().split("\n"),
    )
    merged = [row if "_0." in row else row.rpartition(",")[0] + "," for row in rows]
    Path("sheet.csv").write_text("\n".join([header, *merged]))
    assert load_data("sheet.csv", reading).record() == clean.record()


@pytest.mark.parametrize("pattern", [r"(part\d+)_0", r"part\d+_\d"], ids=["some", "too fine"])
def test_twins_hold_together_what_the_named_groups_leave_apart(pattern):
    data = load_data(write_parts("d", 60), ReadingSettings(group_pattern=pattern))
    assert not parts_in(data.train) & parts_in(data.test)


@pytest.mark.parametrize("seed", range(20))
def test_a_test_set_has_enough_groups_and_every_class_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    # 33 modules with cells of two classes, and a rare class of 25 images by themselves.
    groups = np.concatenate([np.repeat(np.arange(33), 60), 33 + np.arange(25)])
    labels = np.concatenate([rng.random(1980) < 0.3, np.full(25, 2)])
    draws = rng.random(58)[groups]
    modules = enough_to_test(draws[:1980], labels[:1980], groups[:1980], 0.15)
    assert 9 <= len(set(groups[:1980][modules])) <= 16
    held = enough_to_test(draws, labels, groups, 0.15)
    assert np.bincount(labels[held])[2] >= 3 and len(set(labels[~held])) == 3
    assert not set(groups[held]) & set(groups[~held])
    # When a group comes, no other moves from training to the test.
    fewer = (groups != rng.integers(58)) & (draws < 1)
    before = enough_to_test(draws[fewer], labels[fewer], groups[fewer], 0.15)
    assert len(set(groups[fewer][before != held[fewer]])) <= 1


def test_images_by_themselves_get_wilsons_interval():
    expected = binomtest(17, 20).proportion_ci(method="wilson")
    found = interval_percent(np.arange(20) < 17, np.arange(20))
    assert found == pytest.approx([100 * end for end in expected], abs=1e-4)


def test_the_interval_follows_how_much_the_groups_differ():
    groups = np.arange(1200) // 60
    alike, apart = (
        interval_percent(right, groups) for right in (np.arange(1200) % 60 < 51, groups < 17)
    )
    assert apart == pytest.approx(interval_percent(np.arange(20) < 17, np.arange(20)))
    assert alike[0] < 85 < alike[1] and np.ptp(alike) < np.ptp(apart) / 2


@pytest.mark.parametrize("groups", [5, 30, 200])
@pytest.mark.parametrize("correlation", [0.01, 0.3, 0.8])
def test_the_interval_covers_the_truth(groups, correlation):
    rng, weight, covered = np.random.default_rng(groups), 1 / correlation - 1, 0
    for truth in np.tile([0.6, 0.9, 0.98], 70):
        members = np.repeat(np.arange(groups), np.ceil(rng.lognormal(2, 0.7, groups)).astype(int))
        own = rng.beta(truth * weight, (1 - truth) * weight, groups)
        low, high = interval_percent(rng.random(len(members)) < own[members], members)
        covered += low <= 100 * truth <= high
    assert covered / 210 > 0.92


def test_each_class_has_an_interval_of_its_own():
    labels = np.repeat([0, 1], [100, 9])
    guesses = np.column_stack([labels, 1 - labels])
    guesses[-1] = 0, 1
    scores = score(Predictions(np.arange(109), labels, guesses, np.ones(109), 0), ("good", "bad"))
    assert scores.recall_intervals["bad"] == pytest.approx((56.5, 98.0), abs=0.05)


def test_a_few_validation_images_are_no_finding():
    trained("--data", write_parts("d", 60))
    assert 0 < json.loads(Path("run/train.json").read_text())["validation_groups"] < 15
    page = Path(cli("report")["path"]).read_text()
    assert "not calibrated, as too few images" in page and load_model("run").temperature == 1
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


@needs_authors
def test_other_places_on_a_screw_are_mostly_no_twins():
    names = sorted(path.name for path in (AUTHORS / "screws").glob("*.jpg"))
    places = np.unique([name.split("_")[2] for name in names], return_inverse=True)[1]
    store, labels = FileStore(AUTHORS / "screws", names), np.zeros(len(names), np.int64)
    trained, other = (Images.of(store, labels).where(side) for side in (places > 2, places <= 2))
    assert Seen.of(trained).knows(other).mean() < 0.25
