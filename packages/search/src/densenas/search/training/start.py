"""The weights that a training starts from, and what it keeps of their run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from densenas.core.networks.model import Model
from densenas.core.sources.finding import Source
from densenas.core.sources.model_header import Parent
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import write_atomic
from densenas.latency.measuring.verdict import KeptBudget, target_in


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
        weights = network[:-1].state_dict()
        # A checkpoint's numbers may be no names, and torchvision sorts 10 before 2.
        unnamed = not self.tuned and known == tuple(map(str, range(len(known))))
        unsure = unnamed and (len(known) > 10 or class_names[: len(known)] != known)
        places = {} if unsure else {name: n for n, name in enumerate(known)}
        kept = {n: places[name] for n, name in enumerate(class_names) if name in places}
        # A random classifier sends noise into the pretrained features while it learns.
        for name, old in network[-1].state_dict().items() if kept or self.parent else ():
            rows = old.new_zeros(len(class_names), *old.shape[1:])
            rows[[*kept]] = old[[*kept.values()]]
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
        elif (
            not run.initial.exists()
            or hashlib.sha256(run.initial.read_bytes()).hexdigest() != self.sha256
        ):
            self.donor.save(run.initial)
