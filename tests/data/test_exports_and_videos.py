"""What labelling tools export, and videos."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT, cli, invoke, refused, tiny_space, write_folders

from densenas.data.files.videos import CutOffError, sampled_frames
from densenas.search import load_data


def labelled(data):
    """Each image's file name, and its class."""
    return {
        Path(side.store.title(index)).name: data.class_names[label]
        for side in (data.train, data.test)
        for index, label in zip(side.indices, side.labels, strict=True)
    }


def flat_copy(folder, name="{}-{}"):
    """The truth, as `labelled` gives it."""
    Path(folder).mkdir(parents=True)
    truth = {}
    for path in sorted(write_folders(Path(f"source-{Path(folder).name}")).glob("*/*")):
        truth[own := name.format(path.parent.name[::-1], path.name)] = path.parent.name
        shutil.copy(path, Path(folder, own))
    return truth


@pytest.mark.parametrize(
    "cell",
    [
        "/data/upload/1/{}",
        "/data/upload/7/0a1b2c3d-{}",
        "http://localhost:8080/data/upload/1/{}",
        "/data/local-files/?d=home/upload/1/{}",
        "s3://bucket/upload/1/{}?signature=1",
    ],
)
def test_label_studios_paths_are_found_below_its_sheet(cell):
    truth = flat_copy("studio/upload/1", "{} {}")
    rows = [
        f'{n},"{label}","{cell.format(name.replace(" ", "%20"))}"'
        for n, (name, label) in enumerate(truth.items())
    ]
    Path("studio/export.csv").write_text("\n".join(["annotation_id,choice,image", *rows]))
    assert labelled(load_data("studio/export.csv")) == truth


@pytest.mark.parametrize("title", ["Line 3", "Labels, week 2\n\nChecked 2026-01-05;;", "Images;;"])
def test_a_title_above_the_header_is_skipped_and_rows_keep_their_numbers(title):
    truth = flat_copy("d")
    lines = [title, "file;label", *(f"{name};{label}" for name, label in truth.items())]
    Path("d/labels.csv").write_text("\r\n".join(lines))
    assert labelled(load_data("d/labels.csv")) == truth
    Path("d/labels.csv").write_text(text := "\n".join([*lines, "last.png;"]))
    assert f"row {len(text.splitlines())}:" in refused("data", "check", "d/labels.csv")


def test_edge_impulses_labels_and_splits_are_read():
    truth = {}
    for split in ("training", "testing"):
        own = flat_copy(f"d/{split}", split + "{}-{}")
        files = [
            {"path": n, "category": split, "label": {"type": "label", "label": v}}
            for n, v in own.items()
        ]
        files[0]["label"] = {"type": "unlabeled"}
        Path("d", split, "info.labels").write_text(json.dumps({"version": 1, "files": files}))
        truth |= dict([*own.items()][1:])
    data = load_data("d")
    assert (
        labelled(data) == truth and len(data.test) == 23 and "2 images have no" in data.warnings[0]
    )
    Path("d/testing/info.labels").write_text(
        '{"files": [{"path": "a.png", "boundingBoxes": [{}]}]}'
    )
    assert "Edge Impulse's format, which cannot be read" in refused("data", "check", "d")


def test_cvats_folder_of_images_without_a_label_is_no_class():
    write_folders(Path("d"), ("cat", "dog", "no_label"))
    assert cli("data", "check", "d")["class_names"] == ["cat", "dog"]
    assert cli("data", "check", "d", "--exact-labels")["classes"] == 3


def write_video(path, tint, seed, frames=12):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 48))
    for _ in range(frames):
        pixels = np.kron(rng.uniform(0, 120, (6, 8, 1)), np.ones((8, 8, 3)))
        writer.write(np.uint8(pixels + 120 * np.eye(3)[tint]))
    writer.release()


def test_each_video_is_a_group_and_predict_answers_for_its_frames():
    for seed in range(10):
        write_video(f"d/{('blue', 'red')[seed % 2]}/{seed}.mp4", 2 * (seed % 2), seed)
    Path("d/red/broken.MOV").write_text("no video")
    data = load_data("d")
    sides = [{s.store.title(i).split("#")[0] for i in s.indices} for s in (data.train, data.test)]
    assert len(labelled(data)) == 120 and len(sides[0]) + len(sides[1]) == 10
    assert "broken.MOV" in data.warnings[0]
    tiny_space(channels=3).architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    result = cli("search", "train", "net.json", "--data", "d", "--steps", 40, "--batch-size", 16)
    assert {one["name"].split()[0] for one in result["by_group"]} == sides[1]
    write_video("long.mp4", 2, 99, frames=200)
    answers = cli("search", "predict", "run", "long.mp4")["predictions"]
    assert [one["image"] for one in answers] == [f"long.mp4#{n:06}" for n in range(0, 200, 5)]
    assert {one["label"] for one in answers} == {"red"}
    failed = invoke("search", "predict", "run", "d/red/broken.MOV")
    assert failed.exit_code and "it is damaged" in failed.stderr
    write_video("shift.avi", 2, 99, frames=200)
    Path("shift.avi").write_bytes((whole := Path("shift.avi").read_bytes())[: len(whole) // 2])
    cut = invoke("search", "predict", "run", "shift.avi")
    assert cut.exit_code and "of its 20 seconds" in cut.stderr and "#000000" in cut.stdout


def test_frames_are_taken_by_time_whatever_rate_a_file_states():
    """One has 10 frames a second for 20 s, and then 2 for 40 s.

    The other has about 10 at uneven times for 30 s, and sound that goes on for 5 s more.
    """
    variable, unstated = (ROOT / "tests/stored" / n for n in ("variable-rate.mp4", "no-rate.webm"))
    numbers = [number for number, _ in sampled_frames(variable)]
    assert numbers == [*range(0, 200, 5), *range(200, 280)]
    assert np.diff([number for number, _ in sampled_frames(unstated)]) == pytest.approx(
        [5] * 59, 0.2
    )
    Path("cut.webm").write_bytes((whole := unstated.read_bytes())[: len(whole) // 2])
    with pytest.raises(CutOffError):
        [*sampled_frames(Path("cut.webm"))]


def test_frames_follow_a_video_that_changes_and_a_lone_one_is_cut_with_a_warning():
    write_video("d/a/clip.mp4", 0, 0), write_video("d/b/clip.mp4", 1, 1)
    data = load_data("d")
    assert len(labelled(data)) == 12 and "one video and nothing else" in data.warnings[0]
    shutil.rmtree("cache")
    assert load_data("d").record() == data.record()
    write_video("d/a/clip.mp4", 0, 2)
    assert load_data("d").record().content_fingerprint != data.record().content_fingerprint


def test_the_video_of_a_live_photo_is_left_to_its_photo():
    write_video(write_folders(Path("d")) / "cat/00.mov", 0, 0)
    data = load_data("d")
    assert len(data.train) + len(data.test) == 24 and data.train.named_groups is None
