"""Builders, builds and seconds for a table's engines, with TensorRT-RTX, which needs no card.

It picks its kernels only when an engine is loaded, so a card's TensorRT takes longer for a build.
"""

import argparse
import importlib
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import RESULTS, Results

from densenas.core import load_space
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.graphs.weights import timing_weights
from densenas.latency import BackendSettings, Table
from densenas.latency.backends.tensorrt.engines import Engines
from densenas.latency.tables.work import Work, reference_networks

COUNTS = Counter()


class Counting(Engines):
    def _start(self, kind):
        COUNTS["builders"] += 1
        return super()._start(kind)

    def configure(self, builder, network, batch_range):
        COUNTS["builds"] += 1
        config = super().configure(builder, network, batch_range)
        config.num_compute_capabilities = 1
        config.set_compute_capability(self.trt.ComputeCapability.SM86, 0)
        return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--space", default="mobile")
    parser.add_argument("--out", default=RESULTS / "engines.json")
    arguments = parser.parse_args()
    importlib.import_module("tensorrt_rtx_libs")
    trt, space = importlib.import_module("tensorrt_rtx_bindings"), load_space(arguments.space)
    references, results = reference_networks(space), Results(arguments.out)
    table = Table.model_construct(space=space, references=references, entries={})
    graphs = [*(network.whole for network in references), *Work(table).graphs]
    with tempfile.TemporaryDirectory() as folder:
        for attempt in ("first", "again"):
            COUNTS.update(dict.fromkeys(("builders", "builds"), 0))
            engines, began = (
                Counting(trt, BackendSettings(), Path(folder, "x.cache")),
                time.monotonic(),
            )
            for graph in graphs:
                engines.built(build_graph(graph, timing_weights, 1).SerializeToString())
            disk_mb = sum(file.stat().st_size for file in Path(folder).rglob("*.engine")) >> 20
            row = {"graphs": len(graphs), **COUNTS, "seconds": round(time.monotonic() - began, 1)}
            results.record(f"{space.name}, {attempt}", {**row, "disk_mb": disk_mb})
            COUNTS.clear()


if __name__ == "__main__":
    main()
