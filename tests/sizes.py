"""Amounts of work that suit real runs, cut down to suit tiny ones."""

from dataclasses import replace
from functools import cache

import numpy as np

from densenas.data.readers.named import NAMED

SMALLER = {
    "densenas.latency.doctor._TIMING_S": 0.01,
    "densenas.latency.measuring.measurement._DEFAULT_SECONDS": 0.1,
    "densenas.latency.measuring.measurement._VERDICT_PATIENCE": 1,
    "densenas.latency.measuring.measurement._SOME_FRAMES": 1,
    "densenas.latency.pace._SETTLING_S": 0.001,
    "densenas.search.method._MEASURE_SECONDS": 0.05,
    "densenas.search.prune.method._FITTING_BATCHES": 4,
    "densenas.search.prune.method._PROBE_BATCHES": 1,
    "densenas.search.prune.method._REFITTING_BATCHES": 2,
    "densenas.search.prune.necks._STEPS": 2,
    "densenas.pipeline.planning._TIMING_S": 0.01,
    "densenas.pipeline.planning._TIMED_BATCH": 2,
    "densenas.pipeline.plan._SAMPLING_S": 0.1,
    "densenas.pipeline.plan._WHOLE_SAMPLING_S": 0.1,
    "densenas.search.prune.method._TEACHERS_TIMING_S": 0.02,
    "densenas.search.prune.teacher._LEAST_SIDE_PX": 64,
    "densenas.search.scouting._FIRST_SHARE": 0,
    "densenas.train.trainer._FEWEST_NORM_BATCHES": 2,
    "densenas.train.evaluation.novelty._IMAGES": 256,
    "densenas.train.quantization._CALIBRATION_BATCHES": 2,
    "densenas.train.quantization._STAND_IN_IMAGES": 64,
    "densenas.train.quantization._STEPS": 5,
    # Laying a chart out takes longer than drawing it.
    "matplotlib.layout_engine.ConstrainedLayoutEngine.execute": lambda engine, figure: None,
    # No test cuts the power.
    "os.fsync": lambda descriptor: None,
}
WHOLE_SAMPLE = NAMED["sample"]
_read_once = cache(WHOLE_SAMPLE)


def _small_sample():
    data, rng = _read_once(), np.random.default_rng(0)
    train, test = (
        side.take(np.sort(rng.permutation(len(side))[:count]))
        for side, count in ((data.train, 3000), (data.test, 600))
    )
    return replace(data, train=train, test=test)


def shrink(patch):
    for name, value in SMALLER.items():
        patch.setattr(name, value)
    patch.setitem(NAMED, "sample", _small_sample)
