"""Waiting for a quiet device, on a simulated clock."""

import pytest
from helpers import tiny_space
from simulation import Simulated

from densenas.latency import BackendSettings, build_table, measure
from densenas.latency.backends import BACKENDS

NETWORK = tiny_space().architecture([(2, ["mbconv_k5_t2"])])


@pytest.fixture
def device(monkeypatch):
    kind = type("Device", (Simulated,), {"loaded": [], "slowdown": staticmethod(lambda now_s: 1)})
    monkeypatch.setitem(BACKENDS, "torch", kind)
    return kind


@pytest.mark.parametrize(
    ("busy_s", "share", "verdict"),
    [
        (0, 1.05, "met"),
        (8, 1.05, "met"),
        (8, 0.95, "not met"),
        (99, 1.05, "not confirmed"),
        (99, 0.5, "not confirmed"),
    ],
)
def test_a_verdict_comes_from_a_quiet_spell_or_not_at_all(device, busy_s, share, verdict):
    table = build_table(tiny_space(), settings=BackendSettings(backend="torch"), max_seconds=4)
    true_ms, device.clock_s = measure(NETWORK, table).measured_ms, 0.0
    device.clock_s, device.slowdown = 0.0, staticmethod(lambda now_s: 1.8 if now_s < busy_s else 1)
    assert measure(NETWORK, table, target_ms=share * true_ms, max_seconds=15).budget == verdict
    assert min(busy_s, 13) < device.clock_s < min(busy_s, 15) + 4


def test_the_headroom_follows_the_tables_error(device):
    table = build_table(tiny_space(), settings=BackendSettings(backend="torch"), max_seconds=4)
    steady = table.replace(
        entries={k: e.replace(spread_ms=0.01 * e.ms) for k, e in table.entries.items()}
    )
    found = [steady.replace(error=table.error.replace(mean_percent=p)).headroom for p in (0, 2, 9)]
    assert found == pytest.approx([0.03, 0.05, 0.1])
