"""Running a schedule: progress, history, checkpoints and stopping cleanly."""

import io
import math
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from densenas.core.devices import float32_math
from densenas.core.errors import DensenasError
from densenas.core.files import check_format, write_atomic
from densenas.core.progress import log, progress_bar
from densenas.latency.backends.base import require
from densenas.search.data.feed import Feed
from densenas.search.settings import Recipe
from densenas.search.world import World

CHECKPOINT_SECONDS = 300.0
NOT_FINITE = (
    "The loss is no longer finite, and nothing was saved from this state. Lower --lr and start "
    "again with --force."
)
History = list[dict[str, float]]
_FORMAT, _VERSION = "densenas-checkpoint", 1
_RECORDS, _LOGGED_RECORDS = 40, 8
_SYNC_STEPS = 10
_ESTIMATE_AFTER_S = 5.0
# A short epoch ends without a checkpoint rather than spend more than this share on writing.
_MAX_SAVING_SHARE = 0.03


class Task(Protocol):
    """A search or a training."""

    feed: Feed
    total_steps: int
    steps_per_epoch: int
    # The mean work of a step over the whole schedule, relative to the first steps'.
    relative_work: float

    def steps(self, start: int) -> Iterator[Tensor]:
        """Take each step from `start` on, and yield its loss."""

    def observe(self) -> dict[str, float]:
        """What the history records beside the loss."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        stored = torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
        raise DensenasError(
            f"{path} is truncated or damaged. Restore it, or start again with --force."
        ) from None
    return check_format(stored, _FORMAT, _VERSION, str(path))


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


@contextmanager
def explained_failures() -> Iterator[None]:
    kept = "The last checkpoint is intact, and the same command continues from it."
    try:
        yield
    except torch.OutOfMemoryError:
        raise DensenasError(
            "The GPU ran out of memory. Split each batch with --accumulate 2 or more, and start "
            "again with --force."
        ) from None
    except RuntimeError as error:
        text = str(error)
        if "DataLoader worker" in text:
            raise DensenasError(
                f"A data worker died, often for lack of memory or of /dev/shm: {text} {kept}"
            ) from None
        if isinstance(error, torch.distributed.DistError) or "gloo" in text:
            raise DensenasError(f"Another rank died or cannot be reached. {kept}") from None
        raise


def run_schedule(
    task: Task,
    name: str,
    world: World,
    checkpoint: Path,
    checkpoint_seconds: float,
    tensorboard: bool,
) -> History:
    """Run `task` to its end, from `checkpoint` if there is one."""
    start, history = 0, []
    sums = torch.zeros(2, device=world.device)  # Of losses and of steps, since the last record.
    # Passed on by the leader: other machines need not see its disk.
    if stored := world.decide(lambda: read_checkpoint(checkpoint) if checkpoint.exists() else None):
        start, history = stored["step"], stored["history"]
        sums += stored["sums"].to(world.device)
        task.load_state_dict(stored["task"])
        log.info("Continuing from step %d of %d.", start, task.total_steps)
    del stored
    total, record_every = task.total_steps, max(1, task.total_steps // _RECORDS)
    began_s = saved_s = time.perf_counter()
    saving_s, estimated = 0.0, False
    with (
        _board(
            checkpoint.parent / "tensorboard" / name if tensorboard and world.leads else None
        ) as show,
        _stop_requests() as stop,
        float32_math(tf32=True, tune=name == "train"),
        progress_bar(name, total, "step", start) as bar,
    ):
        for done, loss in zip(range(start + 1, total + 1), task.steps(start), strict=False):
            sums[0] += loss
            sums[1] += 1
            bar.update()
            ends_epoch = done % task.steps_per_epoch == 0
            records = done % record_every == 0 or done == total
            # Reading the loss waits for a GPU, and deciding waits for the other ranks.
            cheap = world.device.type == "cpu" and world.size == 1
            if not (cheap or ends_epoch or records or done % _SYNC_STEPS == 0):
                continue
            world.average([sums])
            if not math.isfinite(mean_loss := float(sums[0] / sums[1])):
                raise DensenasError(NOT_FINITE)
            elapsed_s = time.perf_counter() - began_s
            if records:
                seen = {"loss": mean_loss, **task.observe()}
                seen["data_wait"] = task.feed.waited_s / elapsed_s
                history.append({"step": done, **seen})
                bar.set_postfix_str(f"loss {mean_loss:.3f}", refresh=False)
                if len(history) % _LOGGED_RECORDS == 0:
                    log.info(
                        "Step %d: %s", done, ", ".join(f"{k} {v:.3g}" for k, v in seen.items())
                    )
                show(done, seen)
                sums.zero_()
            if not estimated and elapsed_s > _ESTIMATE_AFTER_S and done > start + 1:
                estimated = True
                step_s = elapsed_s / (done - start) * (1 if start else task.relative_work)
                log.info("Expected duration: %.1f minutes.", step_s * (total - start) / 60)
            since_s = time.perf_counter() - saved_s
            due = since_s > checkpoint_seconds or done == total
            due = due or (ends_epoch and saving_s < _MAX_SAVING_SHARE * since_s)
            stopping, due = world.decide(lambda: (bool(stop), due))  # noqa: B023
            if (due or stopping) and world.leads:
                state = {"step": done, "history": history, "sums": sums, "task": task.state_dict()}
                saving_s = _save(checkpoint, state)
                saved_s = time.perf_counter()
            if stopping:
                log.info("Saved at step %d. The same command continues from there.", done)
                raise KeyboardInterrupt
    return history


def _save(path: Path, state: dict[str, Any]) -> float:
    began_s, buffer = time.perf_counter(), io.BytesIO()
    torch.save({"format": _FORMAT, "version": _VERSION, **state}, buffer)
    write_atomic(path, buffer.getvalue())
    return time.perf_counter() - began_s


def count_steps(recipe: Recipe, feed: Feed, make_task: Callable[[int], Task]) -> int:
    """The schedule's length: as the recipe says, or what fits its `max_minutes`."""
    planned = recipe.total_steps(feed.steps_per_epoch(recipe.batch_size))
    if recipe.max_minutes is None:
        return planned
    seconds = 60 * recipe.max_minutes
    # Miniature schedules, each longer than the last, until one gives a steady rate.
    for trial_steps in (3, 15, 60):
        task, began_s = make_task(trial_steps), time.perf_counter()
        float(sum(islice(task.steps(0), trial_steps)))
        trial_s = feed.world.decide(lambda: time.perf_counter() - began_s)  # noqa: B023
        seconds -= trial_s
        if trial_s > 0.03 * seconds:
            break
    # The rest is left for selection and evaluation.
    fitting = max(1, int(0.8 * seconds * trial_steps / trial_s))
    return min(fitting, planned) if recipe.epochs or recipe.steps else fitting
