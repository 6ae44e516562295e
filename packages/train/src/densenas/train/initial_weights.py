"""The network that a training is for, and the weights that it starts from."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.model_files import load_model, model_of, pretrained_model
from densenas.core.networks.modules import body_of
from densenas.core.ops.names import parse_op
from densenas.core.sources.model_header import ModelHeader, Parent
from densenas.core.sources.resolve import Source, find_source
from densenas.core.spaces.architecture import Architecture, FixedParts, InputSize
from densenas.core.storage.files import read_json
from densenas.core.storage.run_folder import RunFolder, place_in_run
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath, write_atomic
from densenas.train.engine.plans import SearchedWith
from densenas.train.records import TrainPlan
from densenas.train.tasks import Task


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
    # Whether the user gave the donor, with `--init`.
    is_init: bool = False
    # Whether the images of the donor's run are trained on too, so that it does not forget them.
    keeps_images: bool = False

    @classmethod
    def of_winner(cls, run: RunFolder, network: Architecture, inherited: Model) -> "Start":
        """For the network that a search in that folder has just cut from its parent."""
        start, teacher = _from_file(Source(network), inherited, None), RunFolder(run.teacher).model
        found = teacher if teacher.exists() else None
        return replace(start, teacher=found, home=run, place=run.architecture)

    @property
    def parent(self) -> Parent | None:
        return self.donor.parent if self.donor else None

    @property
    def is_its_teacher(self) -> bool:
        """Whether the search left the whole fine-tuned parent as it was."""
        theirs = load_header(self.teacher, ModelHeader).architecture if self.teacher else None
        return theirs == self.source.architecture

    def with_tail_of(self, other: FixedParts) -> "Start":
        """Where that is of another kind, as a neck on a classifier's layers is."""
        own = self.source.architecture
        if own.finds_boxes == other.finds_boxes:
            return self
        ended = own.replace(tail_op=other.tail_op, tail_width=other.tail_width)
        return replace(self, source=replace(self.source, architecture=ended))

    def weights(self, task: Task, class_names: tuple[str, ...]) -> dict[str, Tensor]:
        if self.donor is None:
            return {}
        body, head = (
            body_of(self.donor.network),
            task.head_weights(self.donor, class_names, self.tuned),
        )
        return body.state_dict() | {f"{len(body)}.{name}": values for name, values in head.items()}

    def keep_table_and_budget(self, run: RunFolder) -> None:
        """So that the new run is measured and judged as the one that it came from."""
        home, place = self.home, self.place
        if home and home.path.resolve() == run.path.resolve():
            return
        tables = [place.with_name(f"{place.stem}.lut.json"), home.table] if home and place else []
        if (table := next(filter(Path.exists, tables), None)) and not run.table.exists():
            write_atomic(run.table, table.read_bytes())
        if home and place and (budget := home.stored_budget(place)):
            write_atomic(run.budget, json.dumps(budget, indent=1).encode())
        else:
            run.budget.unlink(missing_ok=True)

    def keep_in(self, run: RunFolder) -> None:
        """A run holds its own copy of a pretrained network, and never needs the hub again."""
        if run.supernet.exists():
            return  # What is there is the search's.
        if not (self.donor and self.parent):
            run.initial.unlink(missing_ok=True)
        elif (
            not run.initial.exists()
            or hashlib.sha256(run.initial.read_bytes()).hexdigest() != self.sha256
        ):
            self.donor.save(run.initial)


def _from_file(source: Source, donor: Model, path: Path | None) -> Start:
    ours = path is not None and path.suffix == ".safetensors"
    content = path.read_bytes() if path and ours else donor.to_bytes(checksum=bool(donor.parent))
    tuned = bool(donor.trained_on or (ours and not donor.parent))
    return Start(source, donor, hashlib.sha256(content).hexdigest(), tuned=tuned)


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


def _is_start_of(donor: Architecture, network: Architecture) -> bool:
    """A detector may start from a classifier, whose tail it has no use for."""
    if network.finds_boxes and not donor.finds_boxes:
        return donor.trunk == network.trunk
    return donor.body == network.body


def _lacks_its_weights(architecture: Architecture, home: RunFolder | None, run: RunFolder) -> bool:
    """Whether it was cut from a pretrained network, as its runs or else its ops show."""
    for folder in (run, home):
        if folder and folder.holds_training:
            plan = TrainPlan.load(folder.train_settings)
            if plan.architecture.same_body(architecture):
                return bool(plan.parent)  # A training that began from scratch may go on.
    if home and home.search_settings.exists():
        return bool(SearchedWith.load(home.search_settings).space.parent_name)
    # Only a pretrained network's stem names its activation.
    return any(parse_op(stem.op).act for stem in architecture.fixed[:1]) and any(
        op.kind == "ds" or (op.inner_width and op.kind != "fused")
        for b in architecture.blocks
        for op in map(parse_op, b.ops)
    )


def _teacher(home: RunFolder | None, place: Path | None) -> Path | None:
    """A run that only fine-tunes its parent has none itself, but its subnets do."""
    if not (home and place and (model := RunFolder(home.teacher).model).exists()):
        return None
    is_own = place.name == home.architecture.name and home.search_settings.exists()
    return None if is_own and not SearchedWith.load(home.search_settings).total_steps else model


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
        donor = model_of(given) or load_model(init)
        if given.model_path and given.model_path.resolve() == run.model.resolve():
            raise DensenasError(
                f"Fine-tuning would replace {given.model_path} itself. Choose another --out."
            )
        if not _is_start_of(donor.architecture, found.architecture):
            raise DensenasError(
                f"{init} has another architecture. Give --init alone, or another model."
            )
        start, (home, place) = (
            _from_file(sized, donor, given.model_path),
            _home_and_place(init, given),
        )
        return replace(start, home=home, place=place, any_size=any_size, is_init=True), run
    if found.pretrained:
        return replace(
            _from_file(sized, pretrained_model(found.pretrained), None), any_size=any_size
        ), run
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
        if header.parent and _is_start_of(header.architecture, found.architecture):
            start, teacher = _from_file(sized, Model.load(weights), weights), _teacher(home, place)
            return replace(start, teacher=teacher, home=home, place=place, any_size=any_size), run
    if weights and _lacks_its_weights(found.architecture, home, run):
        raise DensenasError(
            f"{name} was cut from a pretrained network, but {weights} does not hold the weights "
            "that it inherits. Restore that file, or run `search derive` again. To train it from "
            "scratch all the same, give its `Architecture` to `train` in Python."
        )
    return Start(sized, home=home, place=place), run
