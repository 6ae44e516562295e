"""A new user's first runs, on the lowest versions that we allow. `make first-run` runs this.

Each command is the installed wheel's, with an empty home, no variables of this machine, a terminal
that is not UTF-8, and a hub of the test's own.
"""

import json
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from box_sets import scenes, write_yolo
from helpers import ROOT, small_parent, write_folders
from hub import serving

SHORT = ["--space", "timm/small", "--max-seconds", 1, "--search-epochs", 1, "--epochs", 1]


@pytest.fixture
def densenas():
    Path("hub/timm").mkdir(parents=True), Path("home").mkdir()
    Path(small_parent()).rename("hub/timm/small")
    with serving("hub") as hub:
        variables = {"HOME": str(Path("home").resolve()), "HF_ENDPOINT": hub.url}
        variables |= {"PYTHONIOENCODING": "cp1252", "OMP_NUM_THREADS": "1"}

        def run(*words):
            command = [ROOT / ".venv/lowest/bin/densenas", *map(str, words)]
            done = subprocess.run(command, env=variables, capture_output=True, encoding="cp1252")
            assert done.returncode == 0 and "site-packages" not in done.stderr, done.stderr
            return done.stdout

        yield run


def test_a_classifier_and_a_video(densenas):
    write_folders(Path("pets"), ("cat", "犬"), each=20, size=(70, 80))
    said = densenas("run", "--data", "pets", "--input-size", 32, *SHORT)
    assert all(words in said for words in ("timm/small", "Predicted", "Measured", "report.html"))
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (80, 64))
    for frame in np.random.default_rng(0).integers(0, 255, (20, 64, 80, 3), np.uint8):
        video.write(frame)
    video.release()
    answers = densenas("search", "predict", "run", "clip.mp4")
    assert answers.count("clip.mp4#") == 20 and r"\u72ac" in answers


def test_a_detector(densenas):
    write_yolo("set", scenes(30))
    result = json.loads(densenas("run", "--data", "set", "--input-size", "48x64", *SHORT, "--json"))
    assert result["parent"] == "timm/small" and result["measured_ms"] > 0
    assert result["exported_map50"] == pytest.approx(result["map50"], abs=0.5)
