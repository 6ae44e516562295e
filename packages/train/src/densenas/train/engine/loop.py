"""Running a schedule: its progress, history, checkpoints and stopping cleanly."""

import io
import math
import pickle
import signal
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from densenas.core.errors import DensenasError, log, require
from densenas.core.networks.devices import float32_math, without_tf32
from densenas.core.progress import Progress, duration
from densenas.core.storage.records import check_format
from densenas.core.storage.writing import write_atomic
from densenas.train.engine.distributed import Distributed, RankLoader
from densenas.train.engine.failures import NOT_FINITE

_FORMAT, _VERSION = "densenas-checkpoint", 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile
        stored = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError, zipfile.BadZipFile):
        raise DensenasError(
            f"{path} is truncated or damaged. Restore it, or start again with --force."
        ) from None
    return check_format(stored, _FORMAT, _VERSION, str(path))


def save_checkpoint(path: Path, state: dict[str, Any]) -> float:
    """Gives the seconds that it took."""
    began_s, buffer = time.perf_counter(), io.BytesIO()
    torch.save({"format": _FORMAT, "version": _VERSION, **state}, buffer)
    write_atomic(path, buffer.getvalue())
    return time.perf_counter() - began_s


class Pace:
    """`work_before` gives the work of a schedule's first steps, in any unit.

    The first fortieth is not counted: it starts workers, fills caches and chooses kernels.
    """

    def __init__(self, work_before: Callable[[int], float], start: int, total: int) -> None:
        self._work_before, self._total = work_before, total
        self._warm_at = start + min(max(2, (total - start) // 40), 200)
        self._warm: tuple[int, float] | None = None

    def left_s(self, done: int, now_s: float) -> float | None:
        """None until the steps that were timed outnumber those of the warm-up."""
        if self._warm is None:
            self._warm = (done, now_s) if done >= self._warm_at else None
            return None
        (first, first_s), work = self._warm, self._work_before
        if done - first < min(max(2, self._total // 40), 200):
            return None
        return (now_s - first_s) * (work(self._total) - work(done)) / (work(done) - work(first))


CHECKPOINT_SECONDS = 300.0
History = list[dict[str, float]]
_RECORDS, _LINES = 40, 10
_ACTIONS = {"search": "Searching", "train": "Training"}
_SYNC_STEPS = 10
# A short epoch ends without a checkpoint rather than spend more than this share on writing.
_MAX_SAVING_SHARE = 0.03


class Schedule(Protocol):
    """The steps of a search or a training."""

    loader: RankLoader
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
    schedule: Schedule,
    name: str,
    ranks: Distributed,
    checkpoint: Path,
    checkpoint_seconds: float,
    tensorboard: bool,
) -> History:
    """Run `schedule` to its end, from `checkpoint` if there is one."""
    start, history = 0, []
    sums = torch.zeros(2, device=ranks.device)  # Of losses and of steps, since the last record.
    # Passed on by the leader: other machines need not see its disk.
    if stored := ranks.decide(lambda: read_checkpoint(checkpoint) if checkpoint.exists() else None):
        start, history = stored["step"], stored["history"]
        sums += stored["sums"].to(ranks.device)
        schedule.load_state_dict(stored["task"])
        log.info("Continuing from step %d of %d.", start, schedule.total_steps)
    del stored
    total, record_every = schedule.total_steps, max(1, schedule.total_steps // _RECORDS)
    began_s = saved_s = time.perf_counter()
    saving_s, pace, left_s = 0.0, Pace(schedule.work_before, start, total), None
    lines = _LINES * start // total
    with (
        _board(
            checkpoint.parent / "tensorboard" / name if tensorboard and ranks.leads else None
        ) as show,
        _stop_requests() as stop,
        float32_math(tf32=True, tune=name == "train"),
        Progress(_ACTIONS[name], total, "steps", start) as bar,
    ):
        for done, loss in zip(range(start + 1, total + 1), schedule.steps(start), strict=False):
            sums[0] += loss
            sums[1] += 1
            bar.update(1, left_s or 0)
            ends_epoch = done % schedule.steps_per_epoch == 0
            records = done % record_every == 0 or done == total
            # Reading the loss waits for a GPU, and deciding waits for the other ranks.
            if not (ranks.is_one_cpu or ends_epoch or records or done % _SYNC_STEPS == 0):
                continue
            ranks.average([sums])
            if not math.isfinite(mean_loss := float(sums[0] / sums[1])):
                raise DensenasError(NOT_FINITE)
            elapsed_s = time.perf_counter() - began_s
            if records:
                with without_tf32():
                    seen = {"loss": mean_loss, **schedule.observe()}
                seen["data_wait"] = schedule.loader.waited_s / elapsed_s
                history.append({"step": done, **seen})
                show(done, seen)
                sums.zero_()
            left_s = pace.left_s(done, time.perf_counter())
            if records and _LINES * done // total > lines:
                lines = _LINES * done // total
                rest = f" About {duration(left_s)} left." if left_s else ""
                bar.say(f"Step {done} of {total}: {schedule.describe(seen)}.{rest}")
            since_s = time.perf_counter() - saved_s
            due = since_s > checkpoint_seconds or done == total
            due = due or (ends_epoch and saving_s < _MAX_SAVING_SHARE * since_s)
            stopping, due = ranks.decide(lambda: (bool(stop), due))  # noqa: B023
            if (due or stopping) and ranks.leads:
                state = {
                    "step": done,
                    "history": history,
                    "sums": sums,
                    "task": schedule.state_dict(),
                }
                saving_s = save_checkpoint(checkpoint, state)
                saved_s = time.perf_counter()
            if stopping:
                log.info("Saved at step %d. The same command continues from there.", done)
                raise KeyboardInterrupt
    return history
