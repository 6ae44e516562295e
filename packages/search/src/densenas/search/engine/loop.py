"""Running a schedule: progress, history, checkpoints and stopping cleanly."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from densenas.core.errors import DensenasError, log, require
from densenas.core.networks.devices import float32_math
from densenas.core.progress import Progress, duration
from densenas.search.engine.checkpoints import read_checkpoint, save_checkpoint
from densenas.search.engine.distributed import Distributed, RankFeed
from densenas.search.engine.failures import NOT_FINITE
from densenas.search.engine.pace import Pace

CHECKPOINT_SECONDS = 300.0
History = list[dict[str, float]]
_RECORDS, _LINES = 40, 10
_ACTIONS = {"search": "Searching", "train": "Training"}
_SYNC_STEPS = 10
# A short epoch ends without a checkpoint rather than spend more than this share on writing.
_MAX_SAVING_SHARE = 0.03


class Task(Protocol):
    """A search or a training."""

    feed: RankFeed
    total_steps: int
    steps_per_epoch: int

    def work_before(self, step: int) -> float:
        """The work of the steps before that one, where a plain weight step is 1."""

    def steps(self, start: int) -> Iterator[Tensor]:
        """Take each step from `start` on, and yield its loss."""

    def observe(self) -> dict[str, float]:
        """What the history records beside the loss."""

    def describe(self, seen: dict[str, float]) -> str:
        """A record of the history, for a person."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _board(folder: Path | None) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """A function that logs a step's values for TensorBoard, if there is a folder for that."""
    if folder is None:
        yield lambda step, values: None
        return
    module = require("torch.utils.tensorboard", "Install tensorboard, or the [tensorboard] extra.")
    with module.SummaryWriter(str(folder)) as writer:

        def show(step: int, values: dict[str, float]) -> None:
            for key, value in values.items():
                writer.add_scalar(key, value, step)

        yield show


def run_schedule(
    task: Task,
    name: str,
    ranks: Distributed,
    checkpoint: Path,
    checkpoint_seconds: float,
    tensorboard: bool,
) -> History:
    """Run `task` to its end, from `checkpoint` if there is one."""
    start, history = 0, []
    sums = torch.zeros(2, device=ranks.device)  # Of losses and of steps, since the last record.
    # Passed on by the leader: other machines need not see its disk.
    if stored := ranks.decide(lambda: read_checkpoint(checkpoint) if checkpoint.exists() else None):
        start, history = stored["step"], stored["history"]
        sums += stored["sums"].to(ranks.device)
        task.load_state_dict(stored["task"])
        log.info("Continuing from step %d of %d.", start, task.total_steps)
    del stored
    total, record_every = task.total_steps, max(1, task.total_steps // _RECORDS)
    began_s = saved_s = time.perf_counter()
    saving_s, pace, left_s = 0.0, Pace(task.work_before, start, total), None
    lines = _LINES * start // total
    with (
        _board(
            checkpoint.parent / "tensorboard" / name if tensorboard and ranks.leads else None
        ) as show,
        _stop_requests() as stop,
        float32_math(tf32=True, tune=name == "train"),
        Progress(_ACTIONS[name], total, "steps", start, own_lines=True) as bar,
    ):
        for done, loss in zip(range(start + 1, total + 1), task.steps(start), strict=False):
            sums[0] += loss
            sums[1] += 1
            bar.update(1, left_s or 0)
            ends_epoch = done % task.steps_per_epoch == 0
            records = done % record_every == 0 or done == total
            # Reading the loss waits for a GPU, and deciding waits for the other ranks.
            cheap = ranks.device.type == "cpu" and ranks.size == 1
            if not (cheap or ends_epoch or records or done % _SYNC_STEPS == 0):
                continue
            ranks.average([sums])
            if not math.isfinite(mean_loss := float(sums[0] / sums[1])):
                raise DensenasError(NOT_FINITE)
            elapsed_s = time.perf_counter() - began_s
            if records:
                seen = {"loss": mean_loss, **task.observe()}
                seen["data_wait"] = task.feed.waited_s / elapsed_s
                history.append({"step": done, **seen})
                show(done, seen)
                sums.zero_()
            left_s = pace.left_s(done, time.perf_counter())
            if records and _LINES * done // total > lines:
                lines = _LINES * done // total
                rest = f" About {duration(left_s)} left." if left_s else ""
                log.info("Step %d of %d: %s.%s", done, total, task.describe(seen), rest)
            since_s = time.perf_counter() - saved_s
            due = since_s > checkpoint_seconds or done == total
            due = due or (ends_epoch and saving_s < _MAX_SAVING_SHARE * since_s)
            stopping, due = ranks.decide(lambda: (bool(stop), due))  # noqa: B023
            if (due or stopping) and ranks.leads:
                state = {"step": done, "history": history, "sums": sums, "task": task.state_dict()}
                saving_s = save_checkpoint(checkpoint, state)
                saved_s = time.perf_counter()
            if stopping:
                log.info("Saved at step %d. The same command continues from there.", done)
                raise KeyboardInterrupt
    return history
