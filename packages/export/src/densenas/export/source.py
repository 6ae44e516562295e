"""What is being exported: a network, its table and its graph."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from torch import nn

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.core.graphs.quantization import Int8Form
from densenas.core.graphs.weights import Floats
from densenas.core.networks.folding import folded_weights
from densenas.core.networks.int8 import Int8Network
from densenas.core.networks.model_files import answering, model_of
from densenas.core.networks.novelty import Novelty
from densenas.core.networks.probes import probe_images, random_network
from densenas.core.ops.layers import Segment
from densenas.core.sources.model_header import RESIZE_RECIPE, OperatingPoint, plain_preprocessing
from densenas.core.sources.resolve import find_source
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.storage.run_folder import record_path, set_aside_stale_exports
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.export.interface import InputType, Interface, PixelInterface, SoftmaxInterface
from densenas.export.parity import check_parity
from densenas.export.record import Export, Origin, sha256
from densenas.latency.backends.base import Backend
from densenas.latency.backends.formats import GraphFormat
from densenas.latency.conditions import BackendSettings
from densenas.latency.measuring.measurement import (
    Measurement,
    add_to_run,
    measure_runner,
    not_measured,
    predicted_if_priced,
    seconds_for_measuring,
)
from densenas.latency.measuring.steady_state import frame_times
from densenas.latency.measuring.verdict import target_of
from densenas.latency.tables.table import Table, size_for, table_of
from densenas.latency.timing.runner import Runner
from densenas.train.run_images import RunImages, ScoredOn

# Fields of an `Export`.
Findings = dict[str, Any]
# From whole batches of images, and their size, to the file's outputs.
Infers = Callable[[Floats, int], list[Floats]]
_SCORED_AT_ONCE = 16
_SCREENING = "unknown_percent", "missed_percent", "false_alarm_percent"


class ExportSource:
    """The arguments are those of `export`. Without a model, the weights are random."""

    def __init__(
        self,
        source: StrPath | Architecture,
        table: Table | None,
        input_size: InputSize,
        target_ms: float | None,
        images: RunImages | None,
        settings: BackendSettings | None,
        input_type: InputType | None,
        bgr: bool,
        measure: bool,
        max_seconds: float | None,
    ) -> None:
        self._target, self._images = target_of(source, target_ms), images
        self.settings, self.measure, self._max_seconds = settings, measure, max_seconds
        found = size_for(given := find_source(source), table, input_size)
        self._run, self.table = found.run, table or table_of(found.home)
        model = model_of(found)
        if model and found.resized and (own := model_of(given)) and own.operating_point:
            assert not isinstance(source, Architecture)
            model = (images or RunImages(source)).refitted(model, own.operating_point)
        self.model = model
        self.architecture = model.architecture if model else found.architecture
        self.network: nn.Module = (
            answering(model).network if model else random_network(self.architecture)
        )
        self.novelty = model.novelty if model else Novelty.random(self.architecture.whole)
        self._identity = stored_identity(found.run.model) if model and found.run else None
        if model and found.home and found.home.model.exists():
            set_aside_stale_exports(found.home)
        if found.run:
            self._stem = found.run.path / "model"
        elif isinstance(source, Architecture):
            self._stem = Path("model")
        else:
            path = Path(source)
            self._stem = path.with_suffix("") if path.is_file() else Path(path.resolve().name)
        if model is None:
            # It must never lie under the name that a real model has.
            name = "untrained" if self._stem.name == "model" else f"{self._stem.name}-untrained"
            self._stem = self._stem.with_name(name)
            log.warning(
                "This network is untrained, so the file is only good for checking its latency: its "
                "weights are random. Run `search train` for a model that recognises images."
            )
        if found.resized and not found.pretrained:
            self._stem = self.default_path("-{}x{}".format(*self.architecture.input_size))
            if model and not model.novelty:
                log.warning(
                    "At another size than it was trained at, a file cannot tell unknown images. "
                    "Use `search train --init` with --input-size."
                )
        self.preprocessing = (
            model.preprocessing if model else plain_preprocessing(self.architecture.input_shape)
        )
        self.interface = self._interface(input_type, bgr)

    def _interface(self, wanted: InputType | None, bgr: bool) -> Interface:
        """A file that is not its table's usual one gets a name of its own."""
        usual = "uint8" if self.table and self.table.conditions.frame_size else "float"
        kind = wanted or ("uint8" if bgr or (self.settings and self.settings.frame_size) else usual)
        if kind not in get_args(InputType) or (bgr and kind == "float"):
            raise DensenasError("Give --input float, or --input uint8, which may have --bgr.")
        if (bgr := bgr and self.preprocessing.frame_channels == 3) or kind != usual:
            self._stem = self.default_path(f".{kind}{'-bgr' * bgr}")
        if kind == "float":
            return Interface()
        if self.architecture.finds_boxes:
            return PixelInterface(self.preprocessing, bgr)
        return SoftmaxInterface(
            self.preprocessing, bgr, self.model.temperature if self.model else 1
        )

    def default_path(self, suffix: str) -> Path:
        return self._stem.with_name(self._stem.name + suffix)

    def _quantized(self, form: Int8Form) -> Int8Network:
        parent = self.model and self.model.parent
        if self.model and (self.model.trained_on or not parent):
            if self._images is None:
                raise DensenasError(
                    "INT8 is calibrated on training images. Give `images=RunImages(run)`."
                )
            return self._images.quantized(self.model, form)
        if parent:
            log.warning(
                "This INT8 file is calibrated on noise, for latency checks. Fine-tune first."
            )
        network = Int8Network(self.architecture, self.network, form)
        network.calibrate([probe_images(self.architecture, 16, seed=0)])
        return network

    def checked(self, runner: Infers, batch_size: int, precision: str, runtime: str) -> Findings:
        """The file's parity and its accuracy, in whatever `runner` is of."""

        def infer(images: Floats) -> list[Floats]:
            return runner(images, batch_size)

        network, interface = self.network, self.interface
        error = check_parity(
            self.architecture, network, interface, infer, batch_size, precision, self.novelty
        )
        at_once = batch_size * -(-_SCORED_AT_ONCE // batch_size)
        found: Findings = {"parity_error": error}
        if self._images and self.model:
            scores = self._images.scores(self.model, interface.adapted(infer), at_once)
            if scores:
                found |= {"scored_with": runtime, "scored_on": self._scored_on}
                found |= {"exported_top1": scores.score.top1, "exported_map50": scores.score.map50}
                found |= {f"exported_{key}": getattr(scores, key) for key in _SCREENING}
        return found

    def timed(self, backend: Backend, runner: Runner) -> tuple[Measurement, Findings]:
        """What the budget covers, and beside it the whole way from a frame."""
        if not self.measure:
            return not_measured(backend.conditions, self.predicted_ms), {}
        how, covered = self.preprocessing, backend.settings.frame_size
        usual = self._images.usual_frame(self.model) if self._images and self.model else None
        size, path = covered or (usual[0] if usual else None), None
        try:
            path = size and backend.from_frames(runner, how, size, bool(self.interface.pixels))
        except UnavailableError as error:
            if covered:
                raise
            log.info("The way from a frame is not timed. %s", error)
        seconds = self._max_seconds or seconds_for_measuring(self._target is not None)
        budgeted = path if path and covered else runner
        measurement = measure_runner(
            backend, budgeted, self.table, self.predicted_ms, seconds, ships=True
        )
        if not (path and measurement.measured_ms):
            return measurement, {}
        file = usual[1] if usual and usual[0] == size and backend.host.has("cv2") else None
        times = frame_times(backend, runner, path, file, measurement.measured_ms, seconds)
        return measurement, {**times._asdict(), "frame_size": size}

    @cached_property
    def predicted_ms(self) -> float | None:
        return predicted_if_priced(self.architecture, self.table)

    @cached_property
    def _scored_on(self) -> ScoredOn | None:
        return self._images.scored_on(self.model) if self._images and self.model else None

    def is_timed(self, old: Export) -> bool:
        return bool(old.measured_ms) or not self.measure

    def is_scored(self, old: Export) -> bool:
        """Whether its record has the accuracy and the prediction that it would get now."""
        # The run's own figure stays when its images have gone. No figure stands for other images.
        stays = not self._scored_on and not (self._images and self._images.data)
        scored = old.scored_on == self._scored_on and (self._scored_on or not old.score)
        scored = bool(scored) or (stays and (old.scored_on is None or old.scored_on.own))
        return scored and old.table_hash == self.table_hash

    def _metadata(self) -> dict[str, str]:
        metadata = {"weights": "trained" if self.model else "random", **self.interface.metadata}
        if not (model := self.model):
            names = [f"untrained-{number}" for number in range(self.architecture.classes)]
            return metadata | {"class_names": json.dumps(names)}
        metadata["class_names"] = json.dumps(model.class_names)
        metadata["preprocessing"] = model.preprocessing.model_dump_json()
        if self.preprocessing.in_opencv:
            metadata["resize"] = RESIZE_RECIPE
        if model.temperature != 1 and not self.interface.pixels:
            metadata["temperature"] = json.dumps(model.temperature)
        if model.threshold is not None:
            metadata["threshold"] = json.dumps(model.threshold)
        if model.operating_point:
            metadata["operating_point"] = model.operating_point.model_dump_json()
        if model.parent:
            metadata["parent"] = model.parent.model_dump_json()
        return metadata

    def graph(
        self, kind: GraphFormat, batch_size: int | None, precision: str, form: Int8Form | None
    ) -> bytes:
        """In INT8, `network` becomes the module that rounds as the graph does."""
        weights, half, int8 = folded_weights(self.network), precision == "fp16", None
        if form:
            self.network = rounded = self._quantized(form)
            weights, int8 = rounded.weights, rounded.quantization
            self.novelty = rounded.novelty or self.novelty
            if self.model and rounded.operating_point:
                self.model = self.model.deciding_by(rounded.operating_point)
        whole, weights = self.whole, self.novelty.beside(weights) if self.novelty else weights
        weights, pixels = self.interface.weights(weights, whole), self.interface.pixels
        return kind.write(
            whole,
            weights,
            batch_size,
            half=half,
            int8=int8,
            metadata=self._metadata(),
            pixels=pixels,
        )

    @property
    def whole(self) -> Segment:
        """All that the file runs."""
        return self.architecture.shipped if self.novelty else self.architecture.whole

    @property
    def operating_point(self) -> OperatingPoint | None:
        return self.model.operating_point if self.model else None

    @property
    def table_hash(self) -> str | None:
        return self.table.content_hash if self.table else None

    def judged(self, export: Export) -> Export:
        return export.judged(self._target, self.table)

    def store(
        self, path: Path, content: bytes, origin: Origin, timed: Measurement, findings: Findings
    ) -> Export:
        model = self.model
        export = Export(
            **dict(timed),
            **findings,
            input_type=self.interface.input_type,
            bgr=self.interface.bgr,
            model_identity=self._identity,
            path=str(path),
            sha256=sha256(content),
            origin=origin,
            table_hash=self.table_hash,
            trained=model is not None,
            operating_point=self.operating_point,
            class_names=model.class_names if model else None,
            preprocessing=model.preprocessing if model else None,
        )
        export = self.judged(export)
        write_atomic(path, content)
        export.save(record_path(path))
        add_to_run(self._run, self.table, timed)
        return export
