"""What a run says of its own time, and of what limits its accuracy."""

import logging
import re
import shlex
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, invoke, made_up_table, small_parent, write_folders

from densenas.core import load_space, progress
from densenas.core.errors import log
from densenas.pipeline.plan import Announcer, plan_text
from densenas.pipeline.report import limits
from densenas.search.forecast import Forecast, Pacing
from densenas.search.prune import forecast
from densenas.search.prune.trials import Trials
from densenas.search.records import Rung
from densenas.train.records import TrainPlan

FORECAST = Forecast({"Table": 30, "Tuning": 300, "Training": 240}, ("Tuning", "Training"), 0.4)


def test_a_plan_says_what_fits_the_time_and_what_a_full_run_needs():
    whole, half, starved = (plan_text("net", FORECAST, 30, left_s) for left_s in (None, 300, 200))
    assert all("A full run needs about 10.0 minutes." in text for text in (whole, half, starved))
    assert re.search(r"Tuning +5\.0 minutes", whole) and "--max-minutes" not in whole
    assert re.search(r"Tuning +2\.5 minutes", half) and "about 50% of their steps" in half
    assert re.search(r"Table +30 seconds", half)
    assert "too short for a search in net" in starved


def test_work_that_says_nothing_gets_a_sign_of_life_and_work_that_talks_does_not(monkeypatch):
    monkeypatch.setattr(progress, "_SILENCE_S", 0.3)
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    log.setLevel(logging.INFO)
    with progress.never_silent():
        for _ in range(20):
            log.info("A step.")
            time.sleep(0.02)
        assert set(said) == {"A step."}
        until_s = time.monotonic() + 10
        while len(said) == 20 and time.monotonic() < until_s:
            time.sleep(0.02)
    assert said[20].startswith("Still working")


@pytest.fixture
def flags():
    """For a budget that the whole parent meets with room to spare."""
    write_folders(Path("pets"), each=40, size=(70, 80))
    space = load_space(small_parent()).at_sizes([16, 32]).adapt(classes=2)
    (table := made_up_table(space, lambda part: part.macs / 1e5)).save("table.json")
    target = 1.3 * table.total_ms(space.parent(32))
    command = ["run", "--data", "pets", "--lut", "table.json", "--target-ms", target]
    return [*command, "--no-measure", "--augment", "none"]


def test_a_run_that_would_take_too_long_shortens_its_search_unless_it_is_told(flags, monkeypatch):
    monkeypatch.setattr(forecast, "step_s_per_image", lambda *_: 1.0)
    monkeypatch.setattr(
        "densenas.train.engine.recipe._ON_CPU", {"batch_size": 16, "usual_length": (10, 0, 30)}
    )
    said = invoke(*flags).stderr
    assert said.index("with shortened trainings") < said.index("Fine-tuning the whole")
    assert "shortened" not in invoke(*flags, "--effort", "normal", "--out", "b").stderr
    # The steps turn out far quicker than was forecast, so the winner has time for all of them.
    for folder, steps in (("run", 10), ("run/teacher", 4), ("b", 10), ("b/teacher", 10)):
        assert TrainPlan.load(f"{folder}/train-settings.json").total_steps == steps
    assert "Fine-tuning the whole" not in invoke(*flags).stderr


@pytest.mark.parametrize(("spent_s", "left_s"), [(100, None), (700, 380), (1500, 200)])
def test_the_winner_gets_the_rest_of_the_usual_time_and_never_less_than_a_quick_effort(
    spent_s, left_s
):
    now_s = time.monotonic()
    end_s = Announcer(now_s - spent_s, None, pacing=Pacing(1080, 900, 400)).end_of_training_s()
    assert (end_s and end_s - now_s) == pytest.approx(left_s, abs=5)


def test_the_advice_ships_a_faster_network_without_a_new_ranking(flags, monkeypatch):
    monkeypatch.setattr(limits, "as_good", lambda rung, top: True)
    result = cli(*flags, "--search-epochs", 2, "--epochs", 1)
    costs = [rung["cost"] for rung in result["ladder"]]
    assert len(costs) == 3 and costs == sorted(costs, reverse=True)
    assert all(rung["cost"] <= rung["budget"] for rung in result["ladder"])
    assert result["advice"][0].startswith("The budget is not what limits the accuracy")
    assert "What a faster network costs" in Path("run/report.html").read_text()

    monkeypatch.delattr(Trials, "best_of_each")
    derive, train, export = re.search("`(.*)`", result["advice"][1])[1].split(" && ")
    assert cli(*shlex.split(derive))["predicted_ms"] <= 0.505 * flags[6]
    cli(*shlex.split(train), "--steps", 2)
    assert Path(cli(*shlex.split(export)[1:])["path"]).exists()


def test_a_rung_is_as_good_only_if_both_its_loss_and_its_accuracy_are_within_noise():
    rng = np.random.default_rng(0)
    hardness = rng.uniform(0.2, 0.8, 8)

    def rung(top1, worse_by):
        losses = hardness + worse_by + 0.01 * np.array([1, -1] * 4) * bool(worse_by)
        known = {"budget": 1, "cost": 1, "edges": (), "ops": (), "input_size": (8, 8), "steps": 1}
        return Rung(**known, top1=top1, images=400, losses=tuple(losses))

    top = rung(90, 0)
    assert limits.as_good(rung(88, 0.002), top)
    assert not limits.as_good(rung(86, 0.002), top)
    assert not limits.as_good(rung(90, 0.05), top)
