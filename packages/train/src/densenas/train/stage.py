"""A training from start to finish, in its run folder."""

import math
from dataclasses import replace
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.sources.pretrained.description import ModelFile
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.sizes import shaped_like, side_of
from densenas.core.storage.run_folder import set_aside_stale_exports
from densenas.core.storage.writing import StrPath
from densenas.data.batches.loader import Loader
from densenas.data.sets.dataset import Data, DataRecord
from densenas.data.sets.images import usual_size
from densenas.data.sets.leakage import Seen
from densenas.data.sets.validation import split_for_training
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.lengths import count_steps, wanted_steps
from densenas.train.engine.loop import CHECKPOINT_SECONDS
from densenas.train.engine.plans import data_for, data_records, set_aside
from densenas.train.evaluation.final import Ending
from densenas.train.evaluation.operating_point import fraction_for
from densenas.train.evaluation.test_images import seen_by, warn_of_seen
from densenas.train.inheritance import data_to_train_on, goal_for, settings_for
from densenas.train.initial_weights import Start, find_start
from densenas.train.records import Goal, TrainPlan, TrainSettings
from densenas.train.run import Run
from densenas.train.tasks import task_for
from densenas.train.tasks.results import Trained
from densenas.train.teachers.distillation import Teacher, load_vetted, teacher_for
from densenas.train.teachers.predictor import Predictor, load_predictor
from densenas.train.trainer import Trainer
from densenas.train.trial.augmentation import settle_preprocessing


@without_tf32()
def train(
    source: StrPath | Architecture | None = None,
    data: StrPath | Data | None = None,
    settings: TrainSettings | None = None,
    out: StrPath | None = None,
    *,
    init: StrPath | None = None,
    forget: bool = False,
    teacher: StrPath | ModelFile | Predictor | None = None,
    input_size: InputSize = None,
    good: str | None = None,
    max_missed_percent: float | None = None,
    tensorboard: bool = False,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Any:
    """Train a network on the labels of the data. The same call continues an interrupted training.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        data: The images, or what `load_data` takes. By default, those of the run.
        settings: The recipe. What it leaves open comes from the run that the network is from,
            and then suits the weights that training starts from.
        out: The folder to write. By default the run itself, `fine-tuned` with `init`, or else
            `run`.
        init: A model to fine-tune. A pretrained `source` is fine-tuned without it.
        forget: Leave out the images of `init`'s run, apart from classes that `data` lacks.
        teacher: A model, a checkpoint or an ONNX file of the same classes to distil from. By
            default, a network from a pretrained space learns from its fine-tuned parent.
        input_size: One side, or (height, width), in place of the network's own. A pretrained
            network takes the images' proportions by default.
        good: The class that passes. A finished model gets it without a new training.
        max_missed_percent: The share of the defects that may pass, which sets the threshold.
        tensorboard: Also write TensorBoard logs into the run's folder.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.
        checkpoint_seconds: The longest time between two checkpoints.

    Returns:
        The scores on the test images, and the model's file: a `TrainResult` for classes, and a
        `DetectorResult` for boxes.

    Raises:
        DensenasError: `out` holds another network, or was started with different settings.
    """
    goal = Goal.parse({"good": good, "max_missed_percent": max_missed_percent}, "Settings")
    start, folder = find_start(source, init, input_size, out)
    start = replace(start, keeps_images=start.is_init and not forget)
    # One that began without groups goes on without.
    has_none = not force and folder.holds_training and not data_records(folder)[0].named_groups
    groups = start.donor.training_set if start.donor and not has_none else None
    images, ranks = (
        data_for(start.source.home or start.home, data, groups),
        Distributed.join(device, workers),
    )
    run = Run(folder, images, ranks, force, tensorboard, checkpoint_seconds)
    settings = settings or TrainSettings()
    _start_again_with_more_time(run, start, settings)
    return train_network(run, start, settings, teacher, goal)


def _start_again_with_more_time(run: Run, start: Start, settings: TrainSettings) -> None:
    folder = run.folder
    begun = _begun(run) if run.ranks.leads else None
    if begun and begun.cut_short and settings.has_more_time_than(begun.settings):
        with run.held():
            _replaces_architecture(run, _fitted(start, run.data, begun))
            moved = [folder.train_settings, *folder.train_products, *folder.exports, folder.report]
            set_aside(folder, moved, [folder.architecture, folder.table])


def train_network(
    run: Run,
    start: Start,
    given: TrainSettings,
    teacher: Predictor | StrPath | ModelFile | None = None,
    goal: Goal | None = None,
    steps: int | None = None,
) -> Trained:
    """A `teacher` that is a `Predictor` has been tried on the run's images already.

    Without a `goal`, the network is only a search's teacher. `steps` are those of a run's plan.
    """
    folder, ranks = run.folder, run.ranks
    begun = ranks.decide(lambda: _begun(run))
    data, record = data_to_train_on(run, start, begun)
    run, start = replace(run, data=data), _fitted(start, data, begun)
    settings = ranks.decide(lambda: settings_for(run, start, begun, given, bool(teacher)))
    if (asked := goal) is not None:
        goal = ranks.decide(lambda: goal_for(run, start, asked))
        if not begun and "validation_fraction" not in given.given:
            fraction = fraction_for(goal, data) or settings.validation_fraction
            settings = settings.replace(validation_fraction=fraction)
    guide = _teacher(run, start, teacher, begun) if settings.teacher_weight else None
    with run.held():
        replaces = _replaces_architecture(run, start)
        training = _Training(run, start, guide, settings, begun, goal)
        plan = run.settle(
            training.plan(record),
            folder.train_settings,
            folder.train_products,
            lambda: training.count_steps(steps),
        )
        if finished := ranks.decide(lambda: _finished(run)):
            met = finished.inspection.operating_point if finished.inspection else None
            # An earlier release's detector made its promise for images, and not for boxes.
            is_stale = met and met.max_missed_percent and met.counts_boxes != run.task.COUNTS_BOXES
            if goal and (is_stale or goal != Goal().after(met)):
                return training.ending.decided_again(finished)
            warn_of_seen(finished)
            return finished
        if ranks.leads:
            set_aside_stale_exports(folder)
            if replaces or not folder.architecture.exists():
                start.source.architecture.save(folder.architecture)
            if replaces or training.architecture != start.source.architecture:
                folder.measurement.unlink(missing_ok=True)  # It is that of another head.
            start.keep_in(folder)
            start.keep_table_and_budget(folder)
        log.info("Training on %s for %d steps.", ranks.device, plan.total_steps)
        return training.carried_out(plan.total_steps)


class _Training:
    """Its images, their preparation, and what the trial of augmentations left of its settings."""

    def __init__(
        self,
        run: Run,
        start: Start,
        teacher: Predictor | None,
        settings: TrainSettings,
        begun: TrainPlan | None,
        goal: Goal | None,
    ) -> None:
        self._run, self._start, self._teacher, self._goal = run, start, teacher, goal
        data, donor = run.data, start.donor
        self.architecture = run.task.with_head(start.source.architecture, data)
        # A training that an earlier release began goes on with the images that it had.
        self._class_names = begun.class_names if begun else data.class_names
        fraction = settings.validation_fraction if not begun or begun.keeps_images_back else 0
        seen = b"".join(m.trained_on or b"" for m in (donor, teacher) if m and self._class_names)
        stored = begun.validation if begun else None
        images, self._validation = split_for_training(data.train, fraction, seen, stored)
        self._known = Seen.of(images) | seen_by(donor, data.train) | seen_by(teacher, data.train)
        if begun:
            self._test = data.test.where(~self._known.knows(data.test)) or data.test
        else:
            self._test = self._known.new_among(
                data.test, "the network or its teacher is trained on"
            )
        self._settings, self._preprocessing, self._trial = settle_preprocessing(
            run, settings, images, self.architecture.input_shape, donor, begun, data.train
        )
        sizes = [
            self.architecture.input_size,
            *([teacher.preprocessing.input_size] if teacher else []),
        ]
        self._fed = self._preprocessing.replace(input_size=max(sizes, key=math.prod))
        self._loader = Loader(
            images, self._fed, run.ranks, self._settings.augmentation, self._settings.balance
        )

    def plan(self, record: DataRecord) -> TrainPlan:
        return TrainPlan(
            data=record,
            architecture=self.architecture,
            settings=self._settings,
            init_sha256=self._start.sha256,
            parent=self._start.parent,
            teacher_identity=self._teacher.identity if self._teacher else None,
            class_names=self._class_names and self._run.data.class_names,
            wanted_steps=wanted_steps(self._settings, self._loader),
            trial=self._trial,
            interpolation=self._preprocessing.interpolation,
            even_channels=True,
            validation=self._run.data.train.marks_of_all_but(self._loader.images),
        )

    def count_steps(self, planned: int | None) -> int:
        return count_steps(self._settings, self._loader, self._trainer, planned)

    def _trainer(self, steps: int) -> Trainer:
        run, task = self._run, self._run.task
        initial = self._start.weights(task, run.data.class_names)
        teacher = Teacher(self._teacher, self._fed, run.ranks) if self._teacher else None
        return Trainer(
            task, self.architecture, self._loader, self._settings, steps, initial, teacher
        )

    def carried_out(self, steps: int) -> Trained:
        run, donor, known = self._run, self._start.donor, self._known
        trainer, reading = self._trainer(steps), run.data.reading
        history = run.follow(trainer, "train", run.folder.train_checkpoint)
        trainer.finish()
        learnt_from = filter(None, (donor and Predictor.of(donor), self._teacher))
        model = Model(
            self.architecture,
            run.data.class_names,
            self._preprocessing,
            trainer.network,
            trained_on=known.trained_on,
            training_set=known.training_set(reading.group_column, reading.group_pattern),
            parent=self._start.parent,
            foreign_sources=tuple(dict.fromkeys(n for m in learnt_from for n in m.foreign_sources)),
        )
        return self.ending.of_training(model, history, self._teacher, self._earlier)

    @property
    def ending(self) -> Ending:
        validation = self._validation and self._validation.where(
            ~self._known.knows(self._validation)
        )
        # So few tell nothing, and may all be unreadable.
        validation = validation if validation and len(validation) > 2 else None
        return Ending(self._run, self._loader.images, validation, self._test, self._goal)

    @property
    def _earlier(self) -> Predictor | None:
        """The model that is fine-tuned, if it can be scored on these images."""
        donor, names = self._start.donor, self._run.data.class_names
        if not (donor and self._start.is_init and self._start.tuned):
            return None
        same_task = donor.architecture.finds_boxes == self.architecture.finds_boxes
        knows = donor.class_names == names[: len(donor.class_names)]
        reads = donor.preprocessing.pixel_range == self._preprocessing.pixel_range
        return Predictor.of(donor) if same_task and knows and reads else None


def _teacher(
    run: Run, start: Start, named: Predictor | StrPath | ModelFile | None, begun: TrainPlan | None
) -> Predictor | None:
    if named:
        found = named if isinstance(named, Predictor) else load_vetted(named, run.data, run.ranks)
        return teacher_for(found, run.data, start.source.architecture.channels)
    own = load_predictor(start.teacher) if start.teacher else None
    if own and own.class_names != run.data.class_names:
        log.info("The search's teacher knows other classes, so this trains on the labels alone.")
        return None
    if start.is_its_teacher and not (
        begun and begun.teacher_identity
    ):  # It would only stay as it is.
        log.info("This is the whole fine-tuned parent, so it goes on learning from the labels.")
        return None
    return own


def _replaces_architecture(run: Run, start: Start) -> bool:
    """It refuses where that would lose something."""
    folder, wanted = run.folder, start.source.architecture
    replaces = folder.architecture.exists() and not wanted.same_body(
        Architecture.load(folder.architecture)
    )
    if replaces and folder.search_settings.exists():
        raise DensenasError(f"{folder.path} holds another architecture. Choose another --out.")
    if replaces and not run.force:
        raise DensenasError(
            f"{folder.path} holds another architecture, or this one at another input size. Choose "
            "another --out, or use --force."
        )
    return replaces


def _fitted(start: Start, data: Data, begun: TrainPlan | None) -> Start:
    """With the task's tail. A pretrained network without a size takes the images' proportions."""
    source, task = start.source, task_for(data)
    if start.any_size:
        usual_px, frame = max(source.architecture.input_size), usual_size(data.train)
        side_px = max(usual_px, min(task.DETAIL * usual_px, int(side_of(frame)) // 32 * 32))
        source = source.at_size(
            begun.architecture.input_size if begun else shaped_like(frame, side_px)
        )
    if (ended := task.with_head(source.architecture, data)).body != source.architecture.body:
        source = replace(source, architecture=ended)
    return replace(start, source=source)


def _begun(run: Run) -> TrainPlan | None:
    continues = not run.force and run.folder.holds_training
    return TrainPlan.load(run.folder.train_settings) if continues else None


def _finished(run: Run) -> Trained | None:
    folder = run.folder
    if not (folder.train_result.exists() and folder.model.exists()):
        return None
    size = Model.load(folder.model).architecture.input_size  # A damaged one is no finished result.
    return run.task.RESULT.load(folder.train_result).replace(
        model=str(folder.model), input_size=size
    )
