"""One run: what all of its stages share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from densenas.core.memory import keeping_freed_memory
from densenas.core.storage.files import exclusive
from densenas.core.storage.run_folder import COMMAND, RunFolder
from densenas.data.sets.dataset import Data
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.failures import explained_failures
from densenas.train.engine.loop import CHECKPOINT_SECONDS, History, Schedule, run_schedule
from densenas.train.engine.plans import P, stored_plan
from densenas.train.tasks import Task, task_for


@dataclass(frozen=True)
class Run:
    """Stages hand values to one another. The folder keeps their results, and lets them continue.

    With `force`, earlier results are replaced.
    """

    folder: RunFolder
    data: Data
    ranks: Distributed
    force: bool = False
    tensorboard: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS

    @property
    def task(self) -> Task:
        return task_for(self.data)

    @contextmanager
    def held(self) -> Iterator[None]:
        """No other process works in the folder meanwhile."""
        path, leads = self.folder.path, self.ranks.leads
        lock = exclusive(path / "run") if leads else nullcontext()
        with lock, explained_failures(), keeping_freed_memory():
            # Left by a process that was killed while it wrote.
            for scratch in path.glob(".*.tmp") if leads else ():
                scratch.unlink()
            yield

    def settle(self, wanted: P, path: Path, products: list[Path], steps: Callable[[], int]) -> P:
        """The stored plan if it is the one `wanted`. Otherwise a new one, and the products go."""
        plan = self.ranks.decide(
            lambda: None if self.force else stored_plan(wanted, path, products)
        )
        if plan is None:
            software = {name: version(name) for name in ("densenas", "torch", "numpy")}
            plan = wanted.replace(total_steps=steps(), software=software, command=COMMAND.get())
            for file in products if self.ranks.leads else []:
                file.unlink(missing_ok=True)
        if self.ranks.leads:
            plan.save(path)
        return plan

    def follow(self, schedule: Schedule, name: str, checkpoint: Path) -> History:
        return run_schedule(
            schedule, name, self.ranks, checkpoint, self.checkpoint_seconds, self.tensorboard
        )
