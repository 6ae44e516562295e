"""An ONNX file as a module on our normalised images, or as someone else's detector."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from densenas.core.errors import DensenasError, log
from densenas.core.ops.layers import NOVELTY
from densenas.core.ops.primitives import Shape
from densenas.core.sources.model_header import OperatingPoint, Preprocessing, plain_preprocessing
from densenas.core.sources.pretrained.class_names import listed_names
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.storage.run_folder import warn_if_edited
from densenas.train.engine.inference import onnx_runtime
from densenas.train.tasks.detection.task import USUAL_THRESHOLD
from densenas.train.teachers.onnx_detector import gives_boxes, read_detector

_TYPES = {
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}
_SCORES = re.compile("logit|prob|score|softmax|sigmoid|pred", re.IGNORECASE)
# Noise of these strengths drives a logit out of the range that a probability stays in.
_PROBES = (0, 1, -1, 10, -100)


class _OnnxNetwork(nn.Module):
    """It gives the file's first output as it is."""

    def __init__(
        self, file: ModelFile, session: Any, how: Preprocessing, channels_last: bool
    ) -> None:
        super().__init__()
        self._session, [self._input] = session, session.get_inputs()
        self._file, self._how, self._channels_last = file, how, channels_last

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _run(self, x: NDArray[Any], output: str) -> tuple[NDArray[Any], list[Any]]:
        dims, dtype = self._input.shape, _TYPES[self._input.type]
        if dtype is np.uint8:
            mean, std = (np.reshape(v, (-1, 1, 1)) for v in (self._how.mean, self._how.std))
            x = (255 * (x * std + mean)).round().clip(0, 255)
        x = (x[:, ::-1] if self._file.bgr else x)[:, : dims[3 if self._channels_last else 1]]
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1) if self._channels_last else x, dtype)
        size = dims[0] if isinstance(dims[0], int) and dims[0] > 0 else len(x)
        rows: list[Any] = []
        for batch in np.resize(x, (-(-len(x) // size), size, *x.shape[1:])):
            try:
                [found] = self._session.run([output], {self._input.name: batch})
            except Exception as error:  # ONNX Runtime's errors share no narrower base class.
                raise DensenasError(
                    f"{self._file} fails on images of the shape {batch.shape}. Check "
                    f"--onnx-size. ONNX Runtime says: {error}"
                ) from None
            rows += (
                [found] if size == 1 and np.shape(found)[:1] != (1,) else [*np.atleast_1d(found)]
            )
        labels = [*rows[0]] if rows and isinstance(rows[0], dict) else []
        return np.array(
            [[row[k] for k in labels] if labels else row for row in rows[: len(x)]]
        ), labels

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self._session.get_outputs()]

    def output(self, name: str, images: Tensor) -> Tensor:
        return torch.from_numpy(self._run(images.numpy(force=True), name)[0]).to(images.device)

    def forward(self, images: Tensor) -> Tensor:
        return self.output(self.output_names[0], images)


class _WithNovelty(nn.Module):
    def __init__(self, network: _OnnxNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.network(images), self.network.output(NOVELTY, images)


def _screening(network: _OnnxNetwork, ours: dict[str, str]) -> dict[str, Any]:
    """What one of our own files has for a production line."""
    point = ours.get("operating_point")
    return {
        "operating_point": point and OperatingPoint.parse(json.loads(point), "The file's metadata"),
        "with_novelty": _WithNovelty(network) if ours and NOVELTY in network.output_names else None,
    }


class _OnnxClassifier(_OnnxNetwork):
    """`labels` are the keys of its output, if that is a map."""

    def __init__(
        self,
        file: ModelFile,
        session: Any,
        how: Preprocessing,
        channels_last: bool,
        counts: set[int],
    ) -> None:
        super().__init__(file, session, how, channels_last)
        noise = np.random.default_rng(0).normal(0.5, 1, (len(how.mean), *how.input_size))
        probes = np.stack([strength * noise for strength in _PROBES])
        found = {
            output.name: scores
            for output in session.get_outputs()
            if ("string" not in output.type or "map" in output.type) and output.name != NOVELTY
            if (scores := self._run(probes, output.name)[0]).size
            == len(probes) * max(scores.shape[1:], default=1)
            and (scores.dtype.kind == "f" or scores.size > len(probes))
        }
        if not found:
            raise DensenasError(
                f"{file} gives no score for each class, but only a label, boxes or a map. Export a "
                "classifier with its logits or probabilities as an output."
            )

        def rank(name: str) -> tuple[object, ...]:
            width, is_float = found[name][0].size, found[name].dtype.kind == "f"
            return max(2, width) in counts, is_float, width > 1, bool(_SCORES.search(name)), -width

        self._output = max(found, key=rank)
        if len(found) > 1:
            log.info("%s has several outputs. '%s' is taken for its scores.", file, self._output)
        scores, self.labels = found[self._output], self._run(probes[:1], self._output)[1]
        self._gives_probabilities = not ((scores < 0) | (scores > 1.001)).any()
        self.classes = max(2, scores[0].size)

    def forward(self, images: Tensor) -> Tensor:
        found = self._run(images.numpy(force=True), self._output)[0]
        found = found.astype(np.float32).reshape(len(images), -1)
        if found.shape[1] == 1:  # It is that of the second class.
            found = np.hstack([1 - found if self._gives_probabilities else 0 * found, found])
        if self._gives_probabilities:
            found = np.log(found.clip(1e-20))
        return torch.from_numpy(found).to(images.device)


def weights_digest(path: Path) -> str:
    """The file's SHA-256, which goes on over any files of weights beside it."""
    total = hashlib.sha256(content := path.read_bytes())
    graph = onnx.load_from_string(content).graph
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
    for name in sorted({e.value for t in tensors for e in t.external_data if e.key == "location"}):
        with (path.parent / name).open("rb") as weights:
            total.update(hashlib.file_digest(weights, "sha256").digest())
    return total.hexdigest()


def _session(path: Path) -> Any:
    """For the file's right answers on any CPU, and not for its time."""
    ort = onnx_runtime()
    options = ort.SessionOptions()
    # Left to itself, it also counts the cores that this process may not use.
    options.intra_op_num_threads = torch.get_num_threads()
    for entry in ("force_spinning_stop", "x64quantprecision"):
        options.add_session_config_entry(f"session.{entry}", "1")
    try:
        return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise DensenasError(
            f"{path} is truncated, damaged or not ONNX. Export it again. ONNX Runtime says: {error}"
        ) from None


class OnnxModel(NamedTuple):
    """`classes` are their names, or else their number. `more` has fields of a `Predictor`."""

    network: nn.Module
    classes: tuple[str, ...] | int
    preprocessing: Preprocessing
    temperature: float
    more: dict[str, Any]


def _foreign_detector(file: ModelFile, session: Any) -> OnnxModel:
    found, stored = read_detector(file, session), session.get_modelmeta().custom_metadata_map
    is_numbered = found.class_names[0] == "0" and not file.classes
    return OnnxModel(
        nn.Identity(),
        len(found.class_names) if is_numbered else found.class_names,
        plain_preprocessing(Shape(3, *found.size)).replace(
            mean=file.mean or (0,) * 3, std=file.std or (1,) * 3
        ),
        1.0,
        {"detector": found, "threshold": USUAL_THRESHOLD, "licence": stored.get("license")},
    )


def read_onnx(file: ModelFile) -> OnnxModel:
    if not (path := Path(file.path)).is_file():
        raise DensenasError(f"No file {path}. Check the path.")
    session = _session(path)
    warn_if_edited(path)
    inputs, stored = session.get_inputs(), session.get_modelmeta().custom_metadata_map
    ours = stored if session.get_modelmeta().producer_name == "densenas" else {}
    if not ours and gives_boxes(session):
        return _foreign_detector(file, session)
    dims = inputs[0].shape if len(inputs) == 1 and inputs[0].type in _TYPES else []
    if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
        raise DensenasError(
            f"{path} is no image classifier: it must take one batch of grey or colour images."
        )
    last = dims[1] not in (1, 3)
    channels, size = (dims[3], dims[1:3]) if last else (dims[1], dims[2:])
    if ours.get("weights") == "random":
        raise DensenasError(
            f"{file} is an untrained export, with random weights. Train first, and export again."
        )
    known: dict[str, object] = json.loads(ours.get("preprocessing", "{}"))
    # The second is how Ultralytics marks its classifiers, which take values from 0 to 1.
    if not known and ("uint8" in inputs[0].type or stored.get("task") == "classify"):
        known = {"mean": [0] * channels, "std": [1] * channels}
        known |= {"crop_fraction": 1} if stored.get("author") == "Ultralytics" else {}
    if all(isinstance(side, int) and side > 0 for side in size):
        file = file.replace(input_size=size)
    file = file.replace(bgr=file.bgr or ours.get("input", "").endswith("BGR"))
    how = file.replace(classes=None).completed(stored, channels, 0).preprocessing(known, channels)
    if "threshold" in ours:
        detector, classes = _OnnxNetwork(file, session, how, last), json.loads(ours["class_names"])
        more = {"threshold": float(ours["threshold"]), **_screening(detector, ours)}
        return OnnxModel(detector, tuple(classes), how, 1.0, more)
    counts = {len(names) for names in ([file.classes] if file.classes else listed_names(stored))}
    network = _OnnxClassifier(file, session, how, last, counts)
    names = file.completed(stored, channels, network.classes).classes
    # A map's keys come sorted, whatever the order of the outputs behind it.
    labels = tuple(map(str, network.labels))
    if network.labels != [*range(len(labels))] and (
        not file.classes or {*file.classes} == {*labels}
    ):
        names = labels
    temperature = float(ours.get("temperature", 1))
    more = {"licence": stored.get("license"), **_screening(network, ours)}
    return OnnxModel(network, names or network.classes, how, temperature, more)
