"""What a release promises: its names stay, and its files open. Add to these; never change them."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
from helpers import cli

from densenas.latency import Table
from densenas.search import SearchSettings, search

STORED = Path(__file__).with_name("stored")
NAMES = {
    "core": "Architecture Backbone DensenasError Model Space build_network convert "
    "load_architecture load_model load_space write_space",
    "latency": "BackendCheck BackendSettings Measurement Prediction Table TableDiff Validation "
    "build_table check_backends diff_tables import_table measure plot_validation predict validate "
    "write_csv",
    "search": "Classified Comparison Data DataCheck DerivedFile Evaluation Front SearchResult "
    "SearchSettings TrainResult TrainSettings check_data classify compare data_from_datasets "
    "derive derive_front evaluate fit_space load_data search train",
    "export": "Export export_onnx export_trt",
    "cli": "PipelineResult run_pipeline write_report",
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
    assert derived["architecture"] == searched["architecture"]
    assert "MobileNetV2" in Path(cli("report")["path"]).read_text()
    stored = json.loads(Path("unfinished/search-settings.json").read_text())["settings"]
    continued = search(
        Table.load("run/lut.json"),
        "sample",
        SearchSettings(**stored),
        "unfinished",
        measure=False,
        margin_percent=0,
    )
    first = continued.history[0]
    assert first["loss"] == pytest.approx(searched["history"][0]["loss"])
    assert continued.history[-1]["step"] == stored["steps"]
