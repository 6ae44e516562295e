"""The network that a training is for, and the weights that it starts from."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from densenas.core.arch import Architecture, InputSize
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath, read_json, write_atomic
from densenas.core.model import Model, ModelHeader, Parent
from densenas.core.origin import place_in_run
from densenas.core.progress import log
from densenas.core.run import RunFolder, Source, find_source, load_model
from densenas.core.tensor_files import load_header
from densenas.latency.verdict import KeptBudget, target_in


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Start:
    """`sha256` is that of the donor's stored file, which stays the same when the format grows.

    `home` is the run that the network comes from, and `place` is where it lies in that run.
    """

    source: Source
    donor: Model | None = None
    sha256: str | None = None
    # The fine-tuned parent of the search that the weights are inherited from.
    teacher: Path | None = None
    home: RunFolder | None = None
    place: Path | None = None
    # Whether the donor was trained by this tool, and so on the user's images.
    tuned: bool = False
    # Whether its input size is only that of a pretrained network, which nobody chose.
    any_size: bool = False

    @property
    def parent(self) -> Parent | None:
        return self.donor.parent if self.donor else None

    def weights(self, class_names: tuple[str, ...]) -> dict[str, Tensor]:
        """The classes that the donor knows keep their rows of the classifier."""
        if self.donor is None:
            return {}
        network, known = self.donor.network, self.donor.class_names
        weights, kept = network[:-1].state_dict(), class_names[: len(known)] == known
        # A random classifier sends noise into the pretrained features while it learns.
        for name, old in network[-1].state_dict().items() if kept or self.parent else ():
            rows = old.new_zeros(len(class_names), *old.shape[1:])
            if kept:
                rows[: len(known)] = old
            weights[f"{len(network) - 1}.{name}"] = rows
        return weights

    def keep_table_and_budget(self, run: RunFolder) -> None:
        """So that the new run is measured and judged as the one that it came from."""
        home, place = self.home, self.place
        if home and home.path.resolve() == run.path.resolve():
            return
        tables = [place.with_name(f"{place.stem}.lut.json"), home.table] if home and place else []
        if (table := next(filter(Path.exists, tables), None)) and not run.table.exists():
            write_atomic(run.table, table.read_bytes())
        if home and place and (target := target_in(home, place)):
            KeptBudget(target_ms=target.ms, conditions=target.conditions).save(run.budget)
        else:
            run.budget.unlink(missing_ok=True)

    def keep_in(self, run: RunFolder) -> None:
        """A run holds its own copy of a pretrained network, and never needs the hub again."""
        if run.supernet.exists():
            return  # What is there is the search's.
        if not (self.donor and self.parent):
            run.initial.unlink(missing_ok=True)
        elif not run.initial.exists() or _sha256(run.initial.read_bytes()) != self.sha256:
            self.donor.save(run.initial)


def _from_file(source: Source, donor: Model, path: Path | None) -> Start:
    ours = path is not None and path.suffix == ".safetensors"
    content = path.read_bytes() if path and ours else donor.to_bytes(checksum=bool(donor.parent))
    tuned = bool(donor.trained_on or (ours and not donor.parent))
    return Start(source, donor, _sha256(content), tuned=tuned)


def _kept_copy(name: StrPath | Architecture, run: RunFolder) -> Source | None:
    if isinstance(name, str) and run.initial.exists() and not Path(name).exists():
        header = load_header(run.initial, ModelHeader)
        if header.parent and header.parent.name == name and header.trained_on is None:
            return Source(header.architecture, run.initial)
    return None


def _home_and_place(
    name: StrPath | Architecture, found: Source
) -> tuple[RunFolder | None, Path | None]:
    if isinstance(name, Architecture):
        return None, None
    if found.home or not Path(name).is_file():
        return found.home, found.run.architecture if found.run else Path(name)
    place = place_in_run(Path(name))
    record = place.with_name(f"{place.stem}.result.json")
    stored = read_json(record) if place.parent.name == "derived" and record.exists() else {}
    # The file may have been edited since, or the run searched again.
    if stored.get("architecture") == found.architecture.model_dump(mode="json"):
        return RunFolder(place.parent.parent), place
    return None, None


def _lacks_its_weights(architecture: Architecture, home: RunFolder | None) -> bool:
    """Whether it was cut from a pretrained network, as its run or else its ops show."""
    if home and home.search_settings.exists():
        return "input_sizes" in read_json(home.search_settings)["space"]
    ops = (layer.op for layer in architecture.whole.layers)
    return any(re.match("ir_|ds_|uib_|(basic_block|bottle_neck)_e", op) for op in ops)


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
    any_size = input_size is None and bool(kept or found.pretrained)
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
        start, (home, place) = (
            _from_file(sized, donor, given.model_path),
            _home_and_place(init, given),
        )
        return replace(start, home=home, place=place, any_size=any_size), run
    if found.pretrained:
        return replace(_from_file(sized, found.pretrained.model(), None), any_size=any_size), run
    home, place = _home_and_place(name, found)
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
            teacher = RunFolder(home.teacher).model if home else None
            start = _from_file(sized, Model.load(weights), weights)
            teacher = teacher if teacher and teacher.exists() else None
            return replace(start, teacher=teacher, home=home, place=place, any_size=any_size), run
    if weights and _lacks_its_weights(found.architecture, home):
        log.warning(
            "%s has the layers of a pretrained network, but %s does not hold their weights. It is "
            "trained from scratch, which is far less accurate on few images. Restore that file, "
            "or run `search derive` again.",
            *(name, weights),
        )
    return Start(sized, home=home, place=place), run
