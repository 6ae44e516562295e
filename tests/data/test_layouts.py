"""Folders and sheets as people keep them."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import AUTHORS, cli, invoke, needs_authors, refused, tiny_space
from PIL import Image

from densenas.search import ReadingSettings, check_data, load_data

PETS = ("cat", "dog", "hen")
RNG = np.random.default_rng(0)


def pictures(folder, count, first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        pixels = RNG.integers(0, 256, (10, 12, 3), np.uint8)
        Image.fromarray(pixels).save(Path(folder, f"{number:03}.jpg"))


def classes(folder, each, names=PETS):
    for name in names:
        pictures(Path(folder, name), each)


def sheet(path, header, row, numbers):
    lines = [
        row.format(n=n, pet=PETS[n % 3], hot=",".join("01"[n % 3 == i] for i in range(3)))
        for n in numbers
    ]
    Path(path).write_text("\n".join([header, *lines]))


def read(source, **reading):
    data = load_data(source, ReadingSettings(**reading))
    assert check_data(data).unreadable == ()
    return data.class_names, len(data.train), len(data.test)


def said(*arguments):
    return invoke("data", "check", *arguments).output


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("archive/train", "archive/test"),
        ("a/b (1)/Training", "a/b (1)/Testing"),
        ("training_set/training_set", "test_set/test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "ValidData"),
        ("trainset", "testset"),
        ("train2017", "val2017"),
        ("train/images", "eval/images"),
        ("Train Images", "dev"),
        ("train", "public_test"),
    ],
)
def test_wrappers_and_names_of_splits(train, test):
    classes(Path("d", train), 4)
    classes(Path("d", test), 2)
    classes("d/__MACOSX", 1)
    Path("d/docs").mkdir()
    assert read("d") == (PETS, 12, 6)


def test_a_wrapper_changes_nothing_and_a_lone_split_keeps_its_names():
    classes("clean", 20)
    shutil.copytree("clean", "d/archive/pets")
    pictures("d", 1)
    assert load_data("d").record().changes(load_data("clean").record()) == ""
    shutil.copytree("clean", "lone/train")
    assert load_data("lone").train.store.title(0) == "train/cat/000.jpg"


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "train/monday", "train/friday", "tram"),
        ("bus/a", "bus/b", "train/a", "train/b", "tram/a"),
        ("bus", "test", "train", "tram"),
        ("bus", "train"),
        ("test_tube", "toy train/a", "toy train/b"),
    ],
)
def test_a_class_called_train(names):
    classes("d", 5, names)
    assert read("d")[0] == tuple(sorted({name.split("/")[0] for name in names}))


def test_an_ambiguous_folder_is_named_with_the_flag_that_settles_it():
    classes("d", 5, ("bus", "train/monday", "train/friday"))
    assert "'bus' are left out" in said("d") and "--no-splits" in said("d")
    assert cli("data", "check", "d", "--no-splits")["class_names"] == ["bus", "train"]


@pytest.mark.parametrize("test", ["test", "test/test", "test/unknown"])
def test_splits_without_labels(test):
    pictures(f"d/{test}", 5)
    pictures("d/train", 9)
    assert "gives no labels" in refused("data", "check", "d")
    classes("d/train", 9)
    assert "have no labels, and are left out" in said("d")
    assert load_data("d").test_held_out


def test_links_are_followed_without_looping_and_dangling_ones_are_named():
    classes("d/train", 4)
    classes("d/test", 1)
    pictures("elsewhere", 5)
    links = {
        "more": "../../../elsewhere",
        "again": "more",
        "up": "..",
        "top": "../../..",
        "self": "self",
        "gone": "../nowhere",
    }
    for name, target in links.items():
        Path("d/train/cat", name).symlink_to(target)
    Path("elsewhere/back").symlink_to("../d/train/cat")
    assert read("d") == (PETS, 17, 3)
    assert "cat/gone" in said("d") and "cat/self" in said("d")


def test_a_class_never_vanishes_in_silence():
    classes("d", 5)
    Path("d/fox").mkdir()
    Path("d/fox/1.CR2").touch()
    assert "fox holds only files of the kinds '.cr2'" in said("d")
    for path in Path("d").glob("[cd]*/*"):
        path.write_text("not an image")
    assert "Too few images can be read" in refused("data", "check", "d")


def test_a_run_remembers_how_deep_its_classes_lie():
    classes("d", 8, ("fruit/apple/gala", "fruit/apple/fuji", "fruit/lime", "milk"))
    assert "--class-depth 2 gives 3: 'fruit/apple', 'fruit/lime', 'milk'" in said("d")
    assert "densenas run --data" in (shown := said("d", "--class-depth", 3)) and shown.endswith(
        "--class-depth 3\n"
    )
    tiny_space().architecture([]).save("net.json")
    trained = cli("search", "train", "net.json", "--data", "d", "--class-depth", 3, "--steps", 2)
    assert len(trained["recall"]) == 4
    for data in ([], ["--data", "d"]):
        assert cli("search", "eval", *data)["recall"] == trained["recall"]
    assert "--class-depth 3" in Path(cli("report")["path"]).read_text()


@needs_authors
def test_grocery_has_its_published_classes():
    found = [
        load_data(AUTHORS / "grocery", ReadingSettings(class_depth=depth)) for depth in (1, 2, 3)
    ]
    assert [len(data.class_names) for data in found] == [3, 43, 81]


def test_one_hot_sheets_in_each_split():
    for split, count in (("train", 12), ("valid", 3), ("test", 6)):
        pictures(f"d/v1/{split}", count)
        sheet(
            f"d/v1/{split}/_classes.csv",
            "filename, Unlabeled, cat, dog, hen",
            "{n:03}.jpg, 0,{hot}",
            range(count),
        )
    assert read("d") == (PETS, 15, 6)
    assert load_data("d").test.labels.tolist() == [0, 1, 2, 0, 1, 2]
    Path("d/v1/test/_classes.csv").write_text("filename,cat,dog\n000.jpg,1,1")
    assert "'cat', 'dog' are all marked" in refused("data", "check", "d")


@pytest.mark.parametrize(
    ("folder", "header", "row"),
    [
        ("train", "id,label", "{n:03},{pet}"),
        ("train_images", "image_id,breed", "{n},{pet}"),
        ("images/train", ",ImageID,patient_id,Class", "{n},{n:03}.JPG,7,{pet}"),
        ("train", "id,cat,dog,hen", "{n:03},{hot}"),
    ],
)
def test_ids_with_the_images_beside_the_sheet(folder, header, row):
    pictures(f"d/{folder}", 30)
    pictures("d/" + folder.replace("train", "test"), 6)
    sheet("d/train.csv", header, row, range(30))
    sheet("d/test.csv", "id", "{n}", range(6))
    sheet("d/sample_submission.csv", "id,label", "{n},cat", range(6))
    for source in ("d/train.csv", "d"):
        data = load_data(source)
        assert (data.class_names, data.unsplit.labels.tolist()) == (PETS, [0, 1, 2] * 10)
        assert data.unsplit.store.title(0) == f"{folder}/000.jpg"


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("is_valid", "False", "True"),
        ("Is Train", "1", "0"),
        ("test", "no", "yes"),
        ("partition", "0", "2"),
        ("Usage", "Training", "PublicTest"),
        ("data set", "train", "VALID"),
    ],
)
def test_columns_of_splits(column, train, test):
    pictures("d", 12)
    rows = [f"{n:03}.jpg,{PETS[n % 3]},{test if n >= 9 else train},x" for n in range(12)]
    Path("d/l.csv").write_text("\n".join([f"path,label,{column},note", *rows]))
    assert read("d/l.csv") == (PETS, 9, 3)
    assert "ignored: 'note'" in said("d/l.csv")
    assert load_data("d/l.csv", ReadingSettings(no_splits=True)).test_held_out


def test_a_column_of_labels_is_asked_for_when_several_could_be():
    pictures("d", 12)
    sheet("d/l.csv", "file,species,age", "{n:03}.jpg,{pet},{n}", range(12))
    assert "--label-column" in refused("data", "check", "d")
    assert read("d", label_column="Species")[0] == PETS


def test_labels_that_look_alike():
    labels = [
        "sea cow",
        "Sea  Cow",
        "sea\xa0cow",
        "\ufeffsea cow\u200b",
        "sea cow",
        "a",
        "A",
        "\uff53ea cow.",
    ]
    pictures("d", 24)
    rows = [f"{n:03}.jpg,{labels[n % 8]}" for n in range(24)]
    Path("d/l.csv").write_text("\n".join(rows))
    assert read("d/l.csv")[0] == ("A", "a", "sea cow")
    assert "look alike" in said("d/l.csv")
    assert len(read("d/l.csv", exact_labels=True)[0]) == 7


@pytest.mark.parametrize("name", ["plain_text/{}-00000-of-00001", "x/full/{}/0000"])
def test_parquet_under_a_configuration(name):
    for split, count in (("train", 9), ("test", 3)):
        pictures(split, count)
        images = [{"bytes": path.read_bytes()} for path in Path(split).iterdir()]
        table = pyarrow.table({"img": images, "label": [PETS[n % 3] for n in range(count)]})
        (path := Path("d", name.format(split) + ".parquet")).parent.mkdir(
            parents=True, exist_ok=True
        )
        pyarrow.parquet.write_table(table, path)
    assert read("d") == (PETS, 9, 3)
    shutil.copytree(next(Path("d").iterdir()), "d/other")
    assert "several sets of Parquet files" in refused("data", "check", "d")
