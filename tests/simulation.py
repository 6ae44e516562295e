"""A backend with known costs, on a clock that drifts and spikes."""

import math

import numpy as np

from densenas.core.ops.layers import Segment
from densenas.latency.backends.base import Backend
from densenas.latency.timing.runner import Runner
from densenas.latency.timing.runtime import Runtime

CALL_MS = 0.05


def true_ms(segment):
    """Additive over layers, and not proportional to MACs."""
    total, shape = 0.0, segment.input
    for layer in segment.layers:
        part = Segment(shape, (layer,))
        total += 0.02 + part.macs / 2e5 + part.activations / 1e4 + 0.05 * ("k5" in layer.op)
        shape = part.output
    return total


def cold_ms(segment):
    """What a pause adds: much for weights and layers, and nothing for multiply-adds."""
    return 0.2 + 0.1 * len(segment.layers) + segment.params / 4e3


class _Runtime(Runtime):
    def pause(self, seconds):
        type(self.backend).clock_s += seconds
        self.backend.is_cold = seconds > 0

    def describe(self):
        return {"simulation": "1"}, {}

    def load(self, graph, for_timing):
        raise NotImplementedError


class Simulated(Backend):
    name = LIBRARY = "torch"
    RUNTIME = "simulation:_Runtime"
    clock_s, is_cold = 0.0, False
    loaded: list[str]
    fail_after = math.inf

    @staticmethod
    def slowdown(now_s):
        """A drift of ±8%, and 60% slower for 3 seconds in every 10."""
        return (1 + 0.08 * math.sin(now_s / 4)) * (1.6 if now_s % 10 > 7 else 1)

    def __init__(self, settings):
        super().__init__(settings)
        self.rng, self.runtime.backend = np.random.default_rng(0), self

    def now_s(self):
        return type(self).clock_s

    def load(self, segment):
        if len(self.loaded) >= self.fail_after:
            raise KeyboardInterrupt
        self.loaded.append(segment.key)
        return _Runner(self, true_ms(segment) + CALL_MS, cold_ms(segment))


class _Runner(Runner):
    def __init__(self, backend, ms, cold_ms):
        self.backend, self.ms, self.cold_ms = backend, ms, cold_ms

    def time_ms(self):
        backend, noise = self.backend, self.backend.rng.random()
        ms, backend.is_cold = self.ms + backend.is_cold * self.cold_ms, False
        ms *= backend.slowdown(backend.now_s()) * (5 if noise < 0.03 else 1 + 0.02 * noise)
        type(backend).clock_s += ms / 1e3
        return ms

    def outputs(self, images):
        raise NotImplementedError
