"""Training an architecture, from scratch or from a model's weights."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from densenas.core.allocator import keeping_freed_memory
from densenas.core.arch import Architecture
from densenas.core.errors import DensenasError
from densenas.core.files import Document, StrPath, write_atomic
from densenas.core.model import Model
from densenas.core.network import build_network, recompute_norm_statistics, to_device
from densenas.core.progress import log
from densenas.core.run import RunFolder, find_source, load_model
from densenas.search.data.feed import Feed, preprocessing_for
from densenas.search.data.images import Data
from densenas.search.data.loading import load_data
from densenas.search.evaluation import Evaluation, evaluation_batch_size, score_network
from densenas.search.loop import (
    CHECKPOINT_SECONDS,
    count_steps,
    explained_failures,
    run_schedule,
)
from densenas.search.settings import TrainSettings
from densenas.search.stages import Plan, data_of_run, hold, settle_plan
from densenas.search.stepping import Stepper
from densenas.search.world import World

_NORM_BATCHES = 32


class TrainPlan(Plan):
    FORMAT: ClassVar[str] = "densenas-train-settings"

    architecture: Architecture
    settings: TrainSettings
    init_sha256: str | None = None


class TrainResult(Evaluation, Document):
    """Accuracy on the test images, which are looked at once, after the last step."""

    FORMAT: ClassVar[str] = "densenas-train-result"

    model: str
    history: tuple[dict[str, float], ...]


class Training:
    relative_work = 1.0

    def __init__(
        self,
        architecture: Architecture,
        feed: Feed,
        settings: TrainSettings,
        total_steps: int,
        initial: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.feed, self.settings, self.total_steps = feed, settings, total_steps
        self.steps_per_epoch = feed.steps_per_epoch(settings.batch_size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = build_network(architecture)
        self.network.load_state_dict(initial or {}, strict=False)
        to_device(self.network, feed.world.device)
        self.stepper = Stepper(self.network, settings, feed.world)

    def steps(self, start: int) -> Iterator[Tensor]:
        settings = self.settings
        for step, batch in enumerate(
            self.feed.shuffled(settings.batch_size, settings.seed, start), start
        ):
            yield self.stepper.step(self.network, batch, settings.lr_at(step, self.total_steps))

    def observe(self) -> dict[str, float]:
        return {}

    def finish(self) -> None:
        """Running statistics lag the weights on a short schedule, and differ between ranks."""
        settings = self.settings
        batches = self.feed.shuffled(settings.batch_size // settings.accumulate, settings.seed + 1)
        count = min(_NORM_BATCHES, self.total_steps)
        recompute_norm_statistics(self.network, (images for images, _ in islice(batches, count)))
        self.feed.world.average(b for b in self.network.buffers() if b.is_floating_point())

    def state_dict(self) -> dict[str, Any]:
        return {"network": self.network.state_dict(), **self.stepper.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.stepper.load_state_dict(state)


def train(
    source: StrPath | Architecture | None = None,
    data: StrPath | Data | None = None,
    settings: TrainSettings | None = None,
    out: StrPath | None = None,
    *,
    init: StrPath | None = None,
    tensorboard: bool = False,
    device: str | None = None,
    force: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> TrainResult:
    """Train a run's or a bare architecture, into `out`: by default that run, or else `run`.

    The data sets the class count. The same call continues an interrupted training. With `init`,
    that model is fine-tuned, by default into `fine-tuned`.
    """
    settings = settings or TrainSettings.preset("fine-tune" if init else "default")
    found = find_source(source or init or "run")
    run = RunFolder(out or ("fine-tuned" if init else found.run.path if found.run else "run"))
    data = load_data(data_of_run(found.home) if data is None else data)
    architecture = found.architecture.replace(classes=len(data.class_names))
    donor = _donor(init, architecture, run) if init else None
    world = World.join(device)
    with hold(run, world), explained_failures(), keeping_freed_memory():
        replaces = run.architecture.exists() and not architecture.same_body(
            Architecture.load(run.architecture)
        )
        if replaces and (not force or run.search_settings.exists()):
            raise DensenasError(f"{run.path} holds another architecture. Choose another --out.")
        preprocessing = preprocessing_for(data.train, architecture.input_shape, settings.augment)
        if donor:
            preprocessing = preprocessing.replace(
                mean=donor.preprocessing.mean, std=donor.preprocessing.std
            )
        feed = Feed(data.train, preprocessing, world, settings.augment, settings.balance)

        def make_task(steps: int) -> Training:
            initial = _inherited(donor, data.class_names) if donor else None
            return Training(architecture, feed, settings, steps, initial)

        plan = settle_plan(
            TrainPlan(
                data=data.record(),
                architecture=architecture,
                settings=settings,
                init_sha256=_digest(donor) if donor else None,
            ),
            run.train_settings,
            [run.train_result, run.model, run.train_checkpoint],
            force,
            lambda: count_steps(settings, feed, make_task),
            world,
        )
        if finished := world.decide(lambda: _finished(run)):
            return finished
        if world.leads:
            if replaces or not run.architecture.exists():
                found.architecture.save(run.architecture)
            if found.home and found.home.table.exists() and not run.table.exists():
                write_atomic(run.table, found.home.table.read_bytes())
        log.info("Training on %s for %d steps.", world.device, plan.total_steps)
        task = make_task(plan.total_steps)
        history = run_schedule(
            task, "train", world, run.train_checkpoint, checkpoint_seconds, tensorboard
        )
        task.finish()
        test = Feed(data.test, preprocessing, world)
        batch_size = evaluation_batch_size(architecture.input_size)
        scores = score_network(task.network, test, data.class_names, batch_size)
        result = TrainResult(**dict(scores), model=str(run.model), history=tuple(history))
        if world.leads:
            Model(architecture, data.class_names, preprocessing, task.network).save(run.model)
            result.save(run.train_result)
            run.train_checkpoint.unlink()
    return result


def _finished(run: RunFolder) -> TrainResult | None:
    done = run.train_result.exists() and run.model.exists()
    return TrainResult.load(run.train_result).replace(model=str(run.model)) if done else None


def _donor(init: StrPath, architecture: Architecture, run: RunFolder) -> Model:
    model, path = load_model(init), find_source(init).model_path
    if path and path.resolve() == run.model.resolve():
        raise DensenasError(f"Fine-tuning would replace {path} itself. Choose another --out.")
    if model.architecture.whole.layers[:-1] != architecture.whole.layers[:-1]:
        raise DensenasError(
            f"{init} has another architecture. Give --init alone, or another model."
        )
    return model


def _inherited(donor: Model, class_names: tuple[str, ...]) -> dict[str, Tensor]:
    """Other classes need a new classifier."""
    kept = donor.network if donor.class_names == class_names else donor.network[:-1]
    return kept.state_dict()


def _digest(model: Model) -> str:
    return hashlib.sha256(model.to_bytes()).hexdigest()
