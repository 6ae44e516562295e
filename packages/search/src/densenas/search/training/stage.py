"""A training from start to finish, in its run folder."""

import math
from dataclasses import replace

from densenas.core.errors import DensenasError, log
from densenas.core.networks.allocator import keeping_freed_memory
from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture, InputSize
from densenas.core.spaces.sizes import shaped_like
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.stale_exports import set_aside_stale_exports
from densenas.core.storage.writing import StrPath
from densenas.search.data.dataset import Data
from densenas.search.data.feed import Feed, preprocessing_for
from densenas.search.data.images import Images, usual_size
from densenas.search.data.seen import Seen
from densenas.search.data.validation import split_for_training
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.loop import CHECKPOINT_SECONDS, run_schedule
from densenas.search.engine.schedule import count_steps, end_of, wanted_steps
from densenas.search.engine.stages import (
    data_for,
    data_records,
    has_more_time,
    hold,
    set_aside,
    settle_plan,
    with_earlier_classes,
)
from densenas.search.engine.trial import settle_augmentation
from densenas.search.training.classifiers import Classifier
from densenas.search.training.concluding import conclude
from densenas.search.training.distilling import Teacher, teacher_for
from densenas.search.training.finding import find_start
from densenas.search.training.inheriting import settings_for, split_for, with_donors_classes
from densenas.search.training.leaks import seen_by, warn_of_seen
from densenas.search.training.onnx_network import OnnxFile
from densenas.search.training.records import TrainPlan, TrainResult
from densenas.search.training.settings import TrainSettings
from densenas.search.training.start import Start
from densenas.search.training.trainer import Trainer


def train(
    source: StrPath | Architecture | None = None,
    data: StrPath | Data | None = None,
    settings: TrainSettings | None = None,
    out: StrPath | None = None,
    *,
    init: StrPath | None = None,
    teacher: StrPath | OnnxFile | None = None,
    input_size: InputSize = None,
    tensorboard: bool = False,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    deadline_s: float | None = None,
) -> TrainResult:
    """Train a network on the classes of the data. The same call continues an interrupted training.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        data: The images, or what `load_data` takes. By default, those of the run.
        settings: The recipe. What it leaves open comes from the run that the network is from,
            and then suits the weights that training starts from.
        out: The folder to write. By default the run itself, `fine-tuned` with `init`, or else
            `run`.
        init: A model to fine-tune. A pretrained `source` is fine-tuned without it.
        teacher: A model, a checkpoint or an ONNX file of the same classes to distil from. By
            default, a network from a pretrained space learns from its fine-tuned parent.
        input_size: One side, or (height, width), in place of the network's own. A pretrained
            network takes the images' proportions by default.
        tensorboard: Also write TensorBoard logs into the run's folder.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.
        checkpoint_seconds: The longest time between two checkpoints.
        deadline_s: A reading of `time.monotonic` to finish by. A stored schedule keeps its length.

    Returns:
        The accuracy on the test images, and the model's file.

    Raises:
        DensenasError: `out` holds another network, or was started with different settings.
    """
    start, run = find_start(source, init, input_size, out)
    ranks = Distributed.join(device, workers)
    begun = ranks.decide(
        lambda: TrainPlan.load(run.train_settings) if run.holds_training and not force else None
    )
    # A training that an earlier release began goes on with the classes and images that it had.
    as_released = begun is not None and begun.class_names is None
    trained = (
        start.donor.training_set
        if start.donor and not (begun and not begun.data.named_groups)
        else None
    )
    data = split_for(start, run, data_for(start.source.home or start.home, data, trained), force)
    record = data.record()
    data = data if as_released else with_donors_classes(start, data)
    if start.tuned and (begun is None or begun.data.earlier):
        records = [begun.data.earlier] if begun else data_records(start.home)
        data, earlier = with_earlier_classes(data, next(iter(records), None))
        record = record.replace(earlier=earlier)
    start = _sized_for(start, data, begun)
    found, donor, taught_by = start.source, start.donor, teacher or start.teacher
    given = settings or TrainSettings()
    settings = ranks.decide(
        lambda: settings_for(
            start, run, begun, given, data, init=bool(init), taught=bool(taught_by)
        )
    )
    architecture = found.architecture.replace(classes=len(data.class_names))
    guide = None
    if taught_by and settings.teacher_weight:
        guide = teacher_for(taught_by, bool(teacher), data, architecture.channels, ranks)
    with hold(run, ranks), explained_failures(), keeping_freed_memory():
        replaces = run.architecture.exists() and not architecture.same_body(
            Architecture.load(run.architecture)
        )
        if replaces and run.search_settings.exists():
            raise DensenasError(f"{run.path} holds another architecture. Choose another --out.")
        if replaces and not force:
            raise DensenasError(
                f"{run.path} holds another architecture, or this one at another input size. "
                "Choose another --out, or use --force."
            )
        if ranks.leads and begun and begun.cut_short and has_more_time(begun.settings, settings):
            moved = [run.train_settings, *run.train_products, *run.exports, run.report]
            set_aside(run, moved, [run.architecture, run.table])
        end_s = end_of(settings, deadline_s)
        # The first release kept no images back.
        fraction = (
            0 if begun and not begun.data.content_fingerprint else settings.validation_fraction
        )
        seen = b"".join(m.trained_on or b"" for m in (donor, guide) if m and not as_released)
        images, validation = split_for_training(data.train, fraction, seen, data.by_groups)
        known = Seen.of(images) | seen_by(donor, data.train) | seen_by(guide, data.train)
        test = _new_test_images(known, data, begun)
        preprocessing = preprocessing_for(
            data.train,
            architecture.input_shape,
            settings.crop_fraction,
            data.pixel_range,
            donor,
            begun.resizes_with(donor) if begun else None,
        )
        settings, trial = settle_augmentation(
            settings, images, data.class_names, preprocessing, donor, ranks, end_s
        )
        preprocessing = preprocessing.replace(crop_fraction=settings.crop_fraction or None)
        sizes = [architecture.input_size, *([guide.preprocessing.input_size] if guide else [])]
        fed = preprocessing.replace(input_size=max(sizes, key=math.prod))
        feed = Feed(images, fed, ranks, settings.augmentation, settings.balance)

        def make_task(steps: int) -> Trainer:
            initial = start.weights(data.class_names)
            return Trainer(
                architecture,
                feed,
                settings,
                steps,
                initial,
                Teacher(guide, fed, settings, ranks) if guide else None,
            )

        plan = settle_plan(
            TrainPlan(
                data=record,
                architecture=architecture,
                settings=settings,
                init_sha256=start.sha256,
                parent=start.parent,
                teacher_identity=guide.identity if guide else None,
                class_names=None if as_released else data.class_names,
                wanted_steps=wanted_steps(settings, feed),
                trial=trial,
                interpolation=preprocessing.interpolation,
            ),
            run.train_settings,
            run.train_products,
            force,
            lambda: count_steps(settings, feed, make_task, end_s),
            ranks,
        )
        if finished := ranks.decide(lambda: _finished(run)):
            warn_of_seen(finished)
            return finished
        if ranks.leads:
            set_aside_stale_exports(run)
            if replaces or not run.architecture.exists():
                found.architecture.save(run.architecture)
            if architecture != found.architecture or replaces:
                run.measurement.unlink(missing_ok=True)  # It is that of another classifier.
            start.keep_in(run)
            start.keep_table_and_budget(run)
        log.info("Training on %s for %d steps.", ranks.device, plan.total_steps)
        task = make_task(plan.total_steps)
        history = run_schedule(
            task, "train", ranks, run.train_checkpoint, checkpoint_seconds, tensorboard
        )
        task.finish()
        foreign = dict.fromkeys(
            name for m in (donor and Classifier.of(donor), guide) if m for name in m.foreign_sources
        )
        model = Model(
            architecture,
            data.class_names,
            preprocessing,
            task.network,
            trained_on=known.trained_on,
            training_set=known.training_set(data.reading.group_column, data.reading.group_pattern),
            parent=start.parent,
            foreign_sources=tuple(foreign),
        )
        # A training that an earlier release began may hold out what its teacher saw.
        validation = validation and validation.where(~known.knows(validation))
        return conclude(
            model, guide, data, test, validation, run, ranks, history, ships=fraction != 0
        )


def _new_test_images(known: Seen, data: Data, begun: TrainPlan | None) -> Images:
    """A training that has begun is not refused. An earlier release may have begun it."""
    if begun is None:
        return known.new_among(data.test, "the network or its teacher is trained on")
    return data.test.where(~known.knows(data.test)) or data.test


def _sized_for(start: Start, data: Data, begun: TrainPlan | None) -> Start:
    """A pretrained network's input takes the images' proportions, unless it has a size here."""
    if not start.any_size:
        return start
    size = shaped_like(usual_size(data.train), max(start.source.architecture.input_size))
    return replace(
        start, source=start.source.at_size(begun.architecture.input_size if begun else size)
    )


def _finished(run: RunFolder) -> TrainResult | None:
    done = run.train_result.exists() and run.model.exists()
    if not done:
        return None
    size = Model.load(run.model).architecture.input_size  # A damaged one is no finished result.
    return TrainResult.load(run.train_result).replace(model=str(run.model), input_size=size)
