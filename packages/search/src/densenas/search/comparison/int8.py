"""A contender as it would ship in INT8, so that its accuracy and its latency are of one file."""

from collections.abc import Sequence
from pathlib import Path

from densenas.core.networks.model import Model
from densenas.core.networks.modules import to_device
from densenas.latency.backends import BACKENDS
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.tables.table import Table
from densenas.search.comparison.records import Contender
from densenas.search.data.dataset import Data
from densenas.search.data.feed import Feed
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.scoring import evaluation_batch_size, score_network
from densenas.search.training.run_images import RunImages


def in_int8(
    one: Contender, models: Sequence[str], data: Data, table: Table, ranks: Distributed
) -> Contender:
    """`models` has one for each seed. The latency is that of the one with most layers in FP32."""
    form, scores, networks = table.conditions.int8_form, [], []
    assert form is not None
    for path in models:
        images = RunImages(Path(path).parent, data, str(ranks.device), ranks.workers)
        networks.append(network := images.quantized(model := Model.load(path), form))
        to_device(network, ranks.device, ranks.memory_format)
        feed = Feed(data.test, model.preprocessing, ranks)
        batch_size = evaluation_batch_size(model.architecture.input_size)
        scores.append(score_network(network, feed, model.class_names, batch_size))
    one = one.replace(
        top1=[s.top1 for s in scores], balanced_top1=[s.balanced_top1 for s in scores]
    )
    if not (slowest := max(networks, key=lambda network: len(network.floats))).floats:
        return one
    measured_ms = None
    if one.measured_ms is not None:
        graph = BACKENDS[table.conditions.backend].FORMAT.write(
            one.architecture.whole,
            slowest.weights,
            table.conditions.batch_size,
            int8=slowest.quantization,
        )
        measured_ms = measure_under(table, None, lambda b: b.load_graph(graph), None).measured_ms
        measured_ms = measured_ms and measured_ms + table.frame_cost_ms(
            one.architecture.input_shape
        )
    return one.replace(predicted_ms=None, measured_ms=measured_ms)
