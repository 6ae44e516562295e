"""The table's estimator against a simulated device, whose true costs are known."""

import numpy as np
import pytest
from helpers import tiny_space
from simulation import CALL_MS, Simulated, true_ms

from densenas.core import DensenasError
from densenas.latency import Table, build_table, measure, validate
from densenas.latency.backends import BACKENDS
from densenas.latency.measuring.validation import score


@pytest.fixture
def device(monkeypatch):
    kind = type("Device", (Simulated,), {"loaded": []})
    monkeypatch.setitem(BACKENDS, "onnxruntime", kind)
    monkeypatch.setitem(BACKENDS, "torch", kind)
    monkeypatch.setattr("densenas.latency.hosts.base.ThisHost.group_bytes", 30 * 2**20)
    return kind


SPACE = tiny_space(input_size=32)


def test_known_costs_are_recovered_through_drift_and_spikes(device):
    table = build_table(SPACE)
    inner = [part for part in SPACE.segments() if part.layers[0].op.startswith("mbconv")]
    stacking = [part for part in inner if part.input == part.output]
    ratios = np.array([table.raw_ms(part) / true_ms(part) for part in stacking])
    assert np.ptp(ratios) < 0.06
    assert not table.doubts
    result = validate(table, 30)
    truth = np.array([true_ms(network.whole) + CALL_MS for network in table.references])
    scale = np.mean(table.scale.references_ms / truth)
    assert 0.9 < scale < 1.1
    for timed in table.networks:
        expected_ms = scale * (true_ms(timed.architecture.whole) + CALL_MS)
        assert table.total_ms(timed.architecture) == pytest.approx(expected_ms, 0.02)
    assert result.mape_percent < 1
    assert result.mape_percent < result.mac_baseline.mape_percent / 2
    assert result.spearman > 0.99


def test_a_neighbour_that_pauses_within_rounds_leaves_no_timing_too_fast(device):
    # As on a shared core: 60% slower, apart from spells of 100 ms.
    pauses = np.random.default_rng(0).random(10_000) < 0.3
    device.slowdown = staticmethod(lambda now_s: 1 if pauses[int(10 * now_s) % 10_000] else 1.6)
    table = build_table(SPACE)
    ratios = [n.ms / (true_ms(n.architecture.whole) + CALL_MS) for n in table.networks]
    assert ratios == pytest.approx([1] * len(ratios), 0.03)


def test_a_slow_sitting_is_put_on_the_tables_scale_with_a_warning(device, caplog):
    table = build_table(SPACE)
    device.slowdown = staticmethod(lambda now_s: 1.5)
    result = measure(table.networks[0].architecture, table, max_seconds=2)
    assert abs(result.error_percent) < 2
    assert result.median_ms > 1.35 * result.measured_ms
    assert "running slower" in caplog.text


def test_validation_warns_of_a_slow_device_and_not_of_ordinary_drift(device, caplog):
    table = build_table(SPACE)
    validate(table, 20)
    assert not caplog.text
    device.slowdown = staticmethod(lambda now_s: 1.5)
    assert validate(table, 20, max_seconds=2).mape_percent < 2
    assert "running slower" in caplog.text


def test_validation_warns_when_its_own_timings_do_not_repeat(device, caplog):
    table = build_table(SPACE)
    steady_load = device.load

    def load(backend, segment):
        runner = steady_load(backend, segment)
        runner.ms *= 1.2 if segment.key in seen else 1
        seen.append(segment.key)
        return runner

    seen, device.load = [], load
    assert validate(table, 20).repeatability_percent == pytest.approx(19, abs=3)
    assert "too unsteady" in caplog.text


def test_a_build_that_is_mostly_disturbed_holds_or_says_so(device, caplog):
    device.slowdown = staticmethod(lambda now_s: 1 if now_s < 3 else 2 + np.sin(9 * now_s))
    for timed in build_table(SPACE).networks:
        assert timed.ms == pytest.approx(true_ms(timed.architecture.whole) + CALL_MS, 0.05)
    # This changes too quickly for the gauge to follow.
    device.slowdown, device.clock_s = staticmethod(lambda now_s: 2 + np.sin(90 * now_s)), 0.0
    assert build_table(SPACE, force=True).doubts
    assert "unreliable" in caplog.text


def test_an_interrupted_build_continues_and_widening_measures_only_what_is_new(device, monkeypatch):
    monkeypatch.setattr("densenas.latency.hosts.base.ThisHost.group_bytes", 8 * 2**20)
    device.fail_after = 20
    with pytest.raises(KeyboardInterrupt):
        build_table(SPACE)
    partial = Table.load("lut.json")
    assert 0 < len(partial.entries) < len(SPACE.segments())
    with pytest.raises(DensenasError, match="unfinished"):
        partial.check_fits(SPACE)
    device.fail_after = np.inf
    table = build_table(SPACE)
    assert partial.entries.items() < table.entries.items()
    device.loaded.clear()
    assert build_table(SPACE) == table
    assert not device.loaded
    wider = build_table(SPACE.replace(ops=(*SPACE.ops, "fused_k3_t2")))
    assert table.entries.items() < wider.entries.items()
    framed = [key for key in device.loaded if key.startswith("depthwise") and "mbconv" in key]
    assert not framed


def test_an_interrupted_rebuild_keeps_the_finished_table(device):
    table = build_table(SPACE)
    device.fail_after = len(device.loaded) + 45
    with pytest.raises(KeyboardInterrupt):
        build_table(SPACE, force=True)
    assert Table.load("lut.json") == table


def test_validation_times_only_networks_that_the_table_has_not_seen(device):
    table = build_table(SPACE)
    device.loaded.clear()
    validate(table, 20)
    assert not {timed.architecture.whole.key for timed in table.networks} & set(device.loaded)


def test_scores_by_hand():
    scores = score(np.array([1.04, 2.16, 2.4, 2.3]), np.array([1.0, 2, 3, 4]))
    assert scores.mape_percent == pytest.approx((4 + 8 + 20 + 42.5) / 4)
    assert (scores.within_5_percent, scores.within_10_percent) == (0.25, 0.5)
    assert scores.spearman == pytest.approx(0.8)


def test_a_table_grows_to_another_tail_and_class_count(device):
    first = build_table(SPACE).networks[0].architecture
    table = build_table(SPACE.replace(tail_width=24, classes=500))
    assert table.error.mean_percent < 2
    assert table.raw_ms(first.segments[-1]) == table.entries[first.segments[-1].key].ms


def test_a_table_whose_graphs_are_all_timed_is_finished(device):
    build_table(SPACE).replace(complete=False, error=None).save("lut.json")
    device.loaded.clear()
    assert build_table(SPACE).complete
    assert len(device.loaded) == 6  # The gauge and the references.
