"""Budgets at a camera's pace, on a simulated device whose cost of a cold start is known."""

import time
from pathlib import Path

import numpy as np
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
from simulation import CALL_MS, Simulated, cold_ms, true_ms

from densenas.core import DensenasError
from densenas.latency import BackendSettings, Measurement, Table, build_table, measure, validate
from densenas.latency.backends import BACKENDS, open_backend
from densenas.latency.measuring.verdict import Target
from densenas.latency.pace import plain_loop_ms
from densenas.latency.timing.runner import Runner
from densenas.search import SearchSettings, search

SPACE, PACED = tiny_space(input_size=32), BackendSettings(fps=30)


@pytest.fixture
def device(monkeypatch):
    kind = type("Device", (Simulated,), {"loaded": []})
    kind.slowdown = staticmethod(lambda now_s: 1 + 0.05 * np.sin(now_s / 4))
    monkeypatch.setitem(BACKENDS, "onnxruntime", kind)
    monkeypatch.setitem(BACKENDS, "torch", kind)
    monkeypatch.setattr("densenas.latency.measuring.measurement._DEFAULT_SECONDS", 30)
    return kind


def paced_ms(network):
    return true_ms(network.whole) + CALL_MS + cold_ms(network.whole)


def test_a_paced_table_recovers_the_cost_of_a_cold_start_in_at_most_twice_the_time(device):
    plain = build_table(SPACE, "plain.json", max_seconds=45)
    plain_s, table = device.clock_s, build_table(SPACE, settings=PACED)
    assert device.clock_s - plain_s < 2 * max(plain_s, 45)
    for timed in plain.networks:
        network = timed.architecture
        assert table.total_ms(network) == pytest.approx(paced_ms(network), 0.06)
        assert plain.total_ms(network) < 0.8 * paced_ms(network)
    assert validate(table, 20).mape_percent < 3
    assert build_table(SPACE) == Table.load("lut.json") == table
    with pytest.raises(DensenasError, match="--fps was not given, now 30"):
        build_table(SPACE, "plain.json", PACED)


def test_a_winner_keeps_its_budget_for_nine_frames_in_ten_measured_or_not(device):
    table = build_table(SPACE, settings=PACED)
    target_ms = float(np.median([paced_ms(timed.architecture) for timed in table.networks]))
    for measuring in (True, False):
        settings, out = SearchSettings(steps=4, target=target_ms), f"run-{measuring}"
        found = search(table, brightness_data(), settings, out, measure=measuring)
        assert 0.7 * target_ms < 1.07 * paced_ms(found.architecture) <= target_ms
    result = measure("run-True")
    assert result.budget == "met" and "a pace of 30 frames a second" in result.budget_note
    assert result.paced_ms == result.median_ms and abs(result.error_percent) < 5
    with pytest.raises(DensenasError, match="would fall behind"):
        search(table, brightness_data(), SearchSettings(steps=4, target=40), "late")


def test_without_a_pace_a_budget_is_for_calls_back_to_back_and_says_so(device):
    network = SPACE.architecture([(2, ["mbconv_k5_t2"])])
    warm_ms = true_ms(network.whole) + CALL_MS
    result = measure(network, target_ms=1.2 * warm_ms)
    assert result.budget == "met" and result.paced_ms == pytest.approx(paced_ms(network), 0.08)
    assert "back to back" in result.budget_note and "is over the budget" in result.budget_note
    assert measure(network, settings=PACED, target_ms=1.2 * warm_ms).budget == "not met"


@pytest.mark.parametrize(
    ("p90_ms", "assured_ms", "uncorrected_ms", "verdict"),
    [
        (1.8, 1.9, 1.5, "met"),
        (1.8, 1.9, 1.8, "met"),  # Even on a slow day.
        (1.8, 1.9, 1.2, "not confirmed"),  # Only on a fast one.
        (1.9, 2.1, 1.5, "not confirmed"),
        (2.2, 2.4, 1.8, "not confirmed"),
        (2.2, 2.4, 1.5, "not met"),
    ],
)
def test_verdicts_at_a_pace(p90_ms, assured_ms, uncorrected_ms, verdict):
    plain = made_up_table(SPACE).conditions
    paced = plain.replace(fps=30)
    times = {"measured_ms": 1.5, "median_ms": 1.5, "uncorrected_ms": uncorrected_ms}
    found = Measurement(
        **times, p90_ms=p90_ms, assured_ms=assured_ms, batch_size=1, conditions=paced
    )
    assert {found.judged(Target(2, it), None).budget for it in (plain, paced)} == {verdict}
    for other in (plain, plain.replace(fps=60)):
        note = found.replace(conditions=other).judged(Target(2, paced), None).budget_note
        assert "--fps was 30" in note


def test_calls_start_one_period_apart_and_a_slow_network_gets_no_pause():
    class Sleeper(Runner):
        outputs = None

        def __init__(self, seconds):
            self.seconds, self.starts_s = seconds, []

        def time_ms(self):
            self.starts_s.append(time.perf_counter())
            time.sleep(self.seconds)
            return 1e3 * self.seconds

    with open_backend(BackendSettings()) as backend:
        for work_s, gap_s in ((0.02, 0.04), (0.05, 0.05)):
            assert len(plain_loop_ms(backend, runner := Sleeper(work_s), 25, 5)) == 5
            assert 0.99 * gap_s <= np.diff(runner.starts_s).min() < gap_s + 0.015


def test_a_whole_run_at_a_pace_says_so_everywhere():
    Path("tiny.toml").write_text(TINY_TOML)
    flags = [
        "run",
        "--data",
        write_folders(Path("pets")),
        "--space",
        "tiny.toml",
        "--max-seconds",
        0.2,
    ]
    flags += ["--search-epochs", 1, "--epochs", 1, "--fps", 1000]
    assert "would fall behind" in refused(*flags, "--target-ms", 5) and not Path("run").exists()
    result = cli(*flags)
    assert result["paced_ms"] == result["median_ms"] and result["export"]["comparable"]
    assert "at 1000 frames a second" in invoke("latency", "show", "run/lut.json").stdout
    assert "a pace of 1000 frames a second" in Path("run/report.html").read_text()
    assert "--fps was 1000, now 500" in refused(*flags[:-1], 500)
    tiny_space().architecture([]).save("arch.json")
    assert "one --fps for all" in refused("latency", "measure", "arch.json", "run")
