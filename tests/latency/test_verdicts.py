"""What is said about a budget, about time, and about a stored answer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    TINY_TOML,
    brightness_data,
    cli,
    invoke,
    made_up_table,
    refused,
    tiny_space,
    write_folders,
)

from densenas.core import DensenasError, load_architecture
from densenas.latency import Measurement
from densenas.latency.measuring.verdict import Target
from densenas.search import SearchSettings, derive, search
from densenas.train.engine.loop import Pace

TABLE = made_up_table(tiny_space())


@pytest.mark.parametrize(
    ("measured_ms", "median_ms", "doubt", "verdict"),
    [
        (0.3185, 0.32, None, "met"),
        (0.3185, 0.33, None, "met"),
        (0.3185, 0.34, None, "not confirmed"),
        (0.2, 0.32, None, "met"),
        (0.3185, 0.6234, None, "not confirmed"),
        (0.34, 0.31, None, "not confirmed"),
        (0.3185, 0.32, "the card throttled", "not confirmed"),
        (None, None, None, "not confirmed"),
        (0.34, 0.35, None, "not met"),
    ],
)
def test_three_verdicts(measured_ms, median_ms, doubt, verdict):
    table = TABLE.replace(warnings=[doubt] if doubt else [])
    found = Measurement(
        measured_ms=measured_ms,
        median_ms=median_ms,
        batch_size=1,
        comparable=True,
        conditions=table.conditions,
    )
    judged = found.judged(Target(0.33, table.conditions), table)
    assert judged.budget == verdict
    assert ("`" in judged.budget_note) == (verdict != "met")
    assert found.judged(None, table).to_dict()["budget"] is None


def test_commands_and_the_report_give_the_verdict(finished, monkeypatch):
    # A machine that is busy with other tests must not withhold the verdict.
    monkeypatch.setattr("densenas.latency.measuring.verdict.MAX_CORRECTION", float("inf"))
    target_ms = json.loads(Path("run/search.json").read_text())["target"]
    for command in (
        ["latency", "measure", "run"],
        ["export", "onnx"],
        ["latency", "measure", "run/model.onnx"],
    ):
        assert cli(*command)["target_ms"] == target_ms
        assert cli(*command, "--target-ms", 1e-6)["budget"] == "not met"
    assert cli("latency", "measure", "run", "--batch-size", 2)["budget"] == "not confirmed"
    busy = Measurement.load("run/measurement.json")
    busy.replace(measured_ms=0.97 * target_ms, median_ms=2 * target_ms).save("run/measurement.json")
    assert "The budget is not confirmed" in Path(cli("report")["path"]).read_text()


def test_a_run_is_measured_with_the_classes_of_its_model(finished):
    write_folders(Path("pets"))
    cli("search", "train", "--data", "pets", "--steps", 2, "--force")
    assert load_architecture("run").classes == 2
    assert (
        cli("arch", "show", "run")["params"]
        == cli("arch", "show", "run/model.safetensors")["params"]
    )
    assert not Path("run/measurement.json").exists()


def test_a_stored_derivation_is_only_used_for_the_same_question(finished):
    target_ms = json.loads(Path("run/search.json").read_text())["target"]
    first = derive("run", target_ms)
    with pytest.raises(DensenasError, match="not those that run was searched on"):
        derive("run", target_ms, data=brightness_data())
    assert derive("run", target_ms * (1 - 1e-9)).target != first.target
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("densenas.latency.timing.machine.cpu_name", lambda: "another")
        assert derive("run", target_ms).measured_ms is None
    assert derive("run", target_ms).measured_ms


def test_a_new_search_makes_old_derivations_stale():
    data, found = brightness_data(), []
    for table in (TABLE, made_up_table(tiny_space(), lambda part: 0.01 + part.params / 2e4)):
        search(table, data, SearchSettings(steps=6, target=0.35), force=True)
        found.append(derive("run", data=data))
        assert found[-1].predicted_ms == pytest.approx(
            table.total_ms(load_architecture(found[-1].path))
        )
    assert found[0].path == found[1].path
    assert found[0].architecture != found[1].architecture


def test_the_estimate_ignores_a_slow_start_and_foresees_dearer_steps():
    def work_before(step):
        return step + 0.5 * max(0, step - 300)

    pace = Pace(work_before, 0, 1000)
    estimates = [
        pace.left_s(done, 6 * min(done, 10) + 0.2 * work_before(done)) for done in range(1, 101)
    ]
    assert estimates[10] is None
    assert estimates[-1] == pytest.approx(0.2 * (900 + 350))


def test_a_log_has_sentences_and_no_bars():
    TABLE.save("lut.json")
    errors = invoke("search", "run", "--steps", 40).stderr
    assert "Step 20 of 40: the training loss is" in errors
    assert not {"\r", "|", "_"} & set(errors)


@pytest.mark.parametrize("package", ["core", "latency", "search", "export", "pipeline"])
def test_openmp_is_told_not_to_spin_before_torch_loads(package):
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    done = subprocess.run(
        [sys.executable, "-c", f"import densenas.{package}, torch"],
        env={**environment, "OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
    )
    if "GOMP_SPINCOUNT" not in done.stderr:
        pytest.skip("this torch does not use GNU OpenMP")
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr


def test_a_refused_target_names_the_size_and_does_not_block_its_correction():
    Path("tiny.toml").write_text(TINY_TOML)
    write_folders(Path("pets"))
    flags = ["run", "--data", "pets", "--space", "tiny.toml", "--max-seconds", 0.2, "--no-measure"]
    flags += ["--search-epochs", 1, "--epochs", 1, "--margin", 0]
    assert "a smaller --input-size" in refused(*flags, "--target-ms", 1e-5, "--input-size", 24)
    result = cli(*flags, "--input-size", 12)
    assert result["input_size"] == [12, 12]
    assert (result["budget"], result["measured_ms"]) == ("not confirmed", None)
    assert len(list(Path("run").glob("unused-lut-*.json"))) == 1
    clash = refused("run", "--data", "pets", "--lut", "run/lut.json", "--space", "small")
    assert "Remove --space, or remove --lut." in clash
