"""The network that a training is for, and the weights that it starts from."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from densenas.core.arch import Architecture, InputSize
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath
from densenas.core.model import Model, ModelHeader, Parent
from densenas.core.pretrained.fetching import is_pretrained
from densenas.core.run import RunFolder, Source, find_source, load_model
from densenas.core.tensor_files import load_header


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Start:
    """`sha256` is that of the donor's stored file, which stays the same when the format grows."""

    source: Source
    donor: Model | None = None
    sha256: str | None = None
    # The fine-tuned parent of the search that the weights are inherited from.
    teacher: Path | None = None

    @property
    def parent(self) -> Parent | None:
        return self.donor.parent if self.donor else None

    def weights(self, class_names: tuple[str, ...]) -> dict[str, Tensor]:
        """Other classes need a new classifier."""
        if self.donor is None:
            return {}
        network = self.donor.network
        if self.donor.class_names == class_names:
            return network.state_dict()
        weights = network[:-1].state_dict()
        if self.parent:
            # A random classifier sends noise into the pretrained features while it learns.
            at, width = (
                f"{len(network) - 1}.linear",
                self.donor.architecture.whole.layers[-1].in_channels,
            )
            weights[f"{at}.weight"] = torch.zeros(len(class_names), width)
            weights[f"{at}.bias"] = torch.zeros(len(class_names))
        return weights

    def keep_in(self, run: RunFolder) -> None:
        """A run holds its own copy of a pretrained network, and never needs the hub again."""
        if run.supernet.exists():
            return  # What is there is the search's.
        if not (self.donor and self.parent):
            run.initial.unlink(missing_ok=True)
        elif not run.initial.exists() or _sha256(run.initial.read_bytes()) != self.sha256:
            self.donor.save(run.initial)


def is_plain_model(init: StrPath | None) -> bool:
    """Whether `init` is a model that was trained from scratch."""
    return bool(init) and not is_pretrained(init or "") and load_model(init or "").parent is None


def _from_file(source: Source, donor: Model, path: Path | None) -> Start:
    ours = path is not None and path.suffix == ".safetensors"
    content = path.read_bytes() if path and ours else donor.to_bytes(checksum=bool(donor.parent))
    return Start(source, donor, _sha256(content))


def _kept_copy(name: StrPath | Architecture, run: RunFolder) -> Source | None:
    if isinstance(name, str) and run.initial.exists() and not Path(name).exists():
        header = load_header(run.initial, ModelHeader)
        if header.parent and header.parent.name == name and header.trained_on is None:
            return Source(header.architecture, run.initial)
    return None


def find_start(
    source: StrPath | Architecture | None,
    init: StrPath | None,
    input_size: InputSize,
    out: StrPath | None,
) -> tuple[Start, RunFolder]:
    """And the folder to train in."""
    name, run = source or init or "run", RunFolder(out or ("fine-tuned" if init else "run"))
    kept = _kept_copy(name, run)
    found = kept or find_source(name)
    run = found.run if found.run and not (out or init) else run
    sized = found.at_size(input_size)
    if init:
        given = find_source(init) if source else found
        donor = given.load_model() or load_model(init)
        if given.model_path and given.model_path.resolve() == run.model.resolve():
            raise DensenasError(
                f"Fine-tuning would replace {given.model_path} itself. Choose another --out."
            )
        if donor.architecture.whole.layers[:-1] != found.architecture.whole.layers[:-1]:
            raise DensenasError(
                f"{init} has another architecture. Give --init alone, or another model."
            )
        return _from_file(sized, donor, given.model_path), run
    if found.pretrained:
        return _from_file(sized, found.pretrained.model(), None), run
    holder = run if kept else found.run
    weights = holder.initial if holder else None
    if not (holder or isinstance(name, Architecture)) and Path(name).suffix == ".json":
        in_run = found.home and Path(name).name == found.home.architecture.name
        weights = (
            found.home.initial if found.home and in_run else Path(name).with_suffix(".safetensors")
        )
    if weights and weights.exists():
        header = load_header(weights, ModelHeader)
        # Another network may have been put beside them since.
        if (
            header.parent
            and header.architecture.whole.layers[:-1] == found.architecture.whole.layers[:-1]
        ):
            teacher = RunFolder(found.home.teacher).model if found.home else None
            start = _from_file(sized, Model.load(weights), weights)
            return replace(start, teacher=teacher if teacher and teacher.exists() else None), run
    return Start(sized), run
