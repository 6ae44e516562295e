"""A stage's place in a run folder: what it was started with, and whether it may go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from pydantic import Field

from densenas.core.errors import DensenasError
from densenas.core.files import Document, differences, exclusive, read_json
from densenas.core.run import RunFolder
from densenas.search.data.images import DataRecord
from densenas.search.engine.distributed import Distributed


class Plan(Document):
    """`total_steps` is settled once, when the stage first starts."""

    data: DataRecord
    total_steps: int = 0
    software: dict[str, str] = Field(default_factory=dict)


P = TypeVar("P", bound=Plan)


def data_of_run(run: RunFolder | None) -> str:
    """The data that the run was trained or searched on."""
    for path in (run.train_settings, run.search_settings) if run else ():
        stored = read_json(path) if path.exists() else None
        if isinstance(stored, dict) and (
            source := DataRecord.parse(stored.get("data"), str(path)).source
        ):
            return source
    raise DensenasError("No data is named. Give --data, for instance --data sample.")


@contextmanager
def hold(run: RunFolder, ranks: Distributed) -> Iterator[None]:
    with exclusive(run.path / "run") if ranks.leads else nullcontext():
        # Left by a process that was killed while it wrote.
        for scratch in run.path.glob(".*.tmp") if ranks.leads else ():
            scratch.unlink()
        yield


def settle_plan(
    wanted: P,
    path: Path,
    stale: list[Path],
    force: bool,
    count_steps: Callable[[], int],
    ranks: Distributed,
) -> P:
    """The stored plan if it is the one `wanted`; else a new one, and the `stale` files go."""

    def stored() -> P | None:
        if force:
            return None
        if not path.exists():
            if found := next((file for file in stale if file.exists()), None):
                raise DensenasError(f"{found} exists. Choose another --out, or use --force.")
            return None
        old = type(wanted).load(path)
        # Data that has moved is still the same data.
        ignored = {"total_steps": True, "software": True, "data": {"source"}}
        if changes := differences(*(p.model_dump(exclude=ignored) for p in (old, wanted))):  # type: ignore[arg-type]
            if not any(file.exists() for file in stale):
                return None
            raise DensenasError(
                f"{path.parent} was started otherwise: {'; '.join(changes)}. Repeat the first "
                "command, choose another --out, or start again with --force."
            )
        return old.replace(data=wanted.data)

    plan = ranks.decide(stored)
    if plan is None:
        software = {name: version(name) for name in ("densenas", "torch", "numpy")}
        plan = wanted.replace(total_steps=count_steps(), software=software)
        for file in stale if ranks.leads else []:
            file.unlink(missing_ok=True)
    if ranks.leads:
        plan.save(path)
    return plan
