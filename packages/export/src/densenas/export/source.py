"""What is being exported: a network, its table and its ONNX graph."""

import json
from pathlib import Path

from densenas.core.arch import Architecture, InputSize
from densenas.core.files import StrPath, write_atomic
from densenas.core.network import random_network
from densenas.core.onnx_graph import build_graph, folded_weights
from densenas.core.progress import log
from densenas.core.run import find_source
from densenas.export.record import Export, Origin, record_path, sha256
from densenas.latency.measurement import Measurement, add_to_run
from densenas.latency.table import Table, size_for, table_of
from densenas.latency.verdict import target_of


class ExportSource:
    """A run's own table is the default. Without a model, the weights are random."""

    def __init__(
        self,
        source: StrPath | Architecture,
        table: Table | None,
        input_size: InputSize,
        target_ms: float | None,
    ) -> None:
        self._target = target_of(source, target_ms)
        found = size_for(find_source(source), table, input_size)
        self._run, self.table = found.run, table or table_of(found.home)
        self.model = model = found.load_model()
        self.architecture = model.architecture if model else found.architecture
        self.network = model.network if model else random_network(self.architecture)
        if model is None:
            log.warning("This network is untrained: its weights are random, for latency checks.")
        if found.run:
            self._stem = found.run.path / "model"
        elif isinstance(source, Architecture):
            self._stem = Path("model")
        else:
            path = Path(source)
            self._stem = path.with_suffix("") if path.is_file() else Path(path.resolve().name)
        if found.resized and not found.pretrained:
            self._stem = self.default_path("-{}x{}".format(*self.architecture.input_size))

    def default_path(self, suffix: str) -> Path:
        return self._stem.with_name(self._stem.name + suffix)

    def graph(self, batch_size: int | None, precision: str) -> bytes:
        metadata = {"weights": "trained" if self.model else "random"}
        if self.model:
            metadata["class_names"] = json.dumps(self.model.class_names)
            metadata["preprocessing"] = self.model.preprocessing.model_dump_json()
            if self.model.temperature != 1:
                metadata["temperature"] = json.dumps(self.model.temperature)
            if self.model.parent:
                metadata["parent"] = self.model.parent.model_dump_json()
        weights, half = folded_weights(self.network), precision == "fp16"
        whole = self.architecture.whole
        graph = build_graph(whole, weights, batch_size, half=half, metadata=metadata)
        content: bytes = graph.SerializeToString()
        return content

    @property
    def table_hash(self) -> str | None:
        return self.table.content_hash if self.table else None

    def judged(self, export: Export) -> Export:
        return export.judged(self._target, self.table)

    def store(
        self, path: Path, content: bytes, origin: Origin, error: float, measurement: Measurement
    ) -> Export:
        model = self.model
        export = Export(
            **dict(measurement),
            path=str(path),
            sha256=sha256(content),
            origin=origin,
            table_hash=self.table_hash,
            trained=model is not None,
            parity_error=error,
            class_names=model.class_names if model else None,
            preprocessing=model.preprocessing if model else None,
        )
        export = self.judged(export)
        write_atomic(path, content)
        export.save(record_path(path))
        add_to_run(self._run, self.table, measurement)
        return export
