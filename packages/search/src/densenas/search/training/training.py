"""A training from start to finish, in its run folder."""

import math

from densenas.core.allocator import keeping_freed_memory
from densenas.core.arch import Architecture, InputSize
from densenas.core.errors import DensenasError
from densenas.core.files import StrPath, write_atomic
from densenas.core.model import Model
from densenas.core.progress import log
from densenas.core.run import RunFolder, find_source, load_model
from densenas.core.tensor_files import stored_identity
from densenas.search.data.feed import Feed, preprocessing_for
from densenas.search.data.images import Data
from densenas.search.data.loading import suitable_space
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.failures import explained_failures
from densenas.search.engine.loop import CHECKPOINT_SECONDS, run_schedule
from densenas.search.engine.schedule import count_steps
from densenas.search.engine.stages import data_for, data_records, hold, settle_plan
from densenas.search.training.concluding import conclude
from densenas.search.training.confidence import split_for_validation
from densenas.search.training.distilling import Teacher, check_teacher
from densenas.search.training.leaks import training_digests, warn_of_seen
from densenas.search.training.records import TrainPlan, TrainResult
from densenas.search.training.settings import TrainSettings
from densenas.search.training.starting import find_start
from densenas.search.training.trainer import Training


def train(
    source: StrPath | Architecture | None = None,
    data: StrPath | Data | None = None,
    settings: TrainSettings | None = None,
    out: StrPath | None = None,
    *,
    init: StrPath | None = None,
    teacher: StrPath | None = None,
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
        settings: The recipe. The default suits the weights that training starts from.
        out: The folder to write. By default the run itself, `fine-tuned` with `init`, or else
            `run`.
        init: A model to fine-tune. A pretrained `source` is fine-tuned without it.
        teacher: A model of the same classes to distil from. By default, a network from a
            pretrained space learns from its fine-tuned parent.
        input_size: One side, or (height, width), in place of the network's own.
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
    found, donor = start.source, start.donor
    data = data_for(found.home, data)
    data = data.split_as(data_records(found.home, None if force else run))
    if donor and donor.trained_on is None and not start.parent:
        data = data.split_by_position()  # As it was, if the donor was trained on these images.
    if start.parent:
        preset = "distil" if teacher or start.teacher else "pretrained"
        settings = (settings or TrainSettings()).based_on(preset, suitable_space(data) != "small")
    settings = settings or TrainSettings.preset("fine-tune" if init else "default")
    architecture = found.architecture.replace(classes=len(data.class_names))
    taught_by = (teacher or start.teacher) if settings.teacher_weight else None
    guide = load_model(taught_by) if taught_by else None
    if guide and not teacher and guide.class_names != data.class_names:
        log.info("The search's teacher knows other classes, so this trains on the labels alone.")
        guide = None
    if guide:
        check_teacher(guide, taught_by, data.class_names, architecture.channels)
    ranks = Distributed.join(device, workers)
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
        preprocessing = preprocessing_for(
            data.train, architecture.input_shape, settings.augment, data.pixel_range
        )
        if donor:
            preprocessing = preprocessing.normalised_as(donor.preprocessing)
        sizes = [architecture.input_size, *([guide.architecture.input_size] if guide else [])]
        fed = preprocessing.replace(input_size=max(sizes, key=math.prod))
        images, validation = split_for_validation(
            data.train, _validation_fraction(run, settings, force)
        )
        feed = Feed(images, fed, ranks, settings.augment, settings.balance)

        def make_task(steps: int) -> Training:
            initial = start.weights(data.class_names)
            return Training(
                architecture,
                feed,
                settings,
                steps,
                initial,
                Teacher(guide, fed, settings, ranks) if guide else None,
            )

        plan = settle_plan(
            TrainPlan(
                data=data.record(),
                architecture=architecture,
                settings=settings,
                init_sha256=start.sha256,
                parent=start.parent,
                teacher_identity=stored_identity(find_source(taught_by).model_path or "")
                if guide and taught_by
                else None,
            ),
            run.train_settings,
            [run.train_result, run.model, run.mistakes, run.train_checkpoint],
            force,
            lambda: count_steps(settings, feed, make_task, deadline_s),
            ranks,
        )
        if finished := ranks.decide(lambda: _finished(run)):
            warn_of_seen(finished)
            return finished
        if ranks.leads:
            if replaces or not run.architecture.exists():
                found.architecture.save(run.architecture)
            if architecture != found.architecture or replaces:
                run.measurement.unlink(missing_ok=True)  # It is that of another classifier.
            start.keep_in(run)
            if found.home and found.home.table.exists() and not run.table.exists():
                write_atomic(run.table, found.home.table.read_bytes())
        log.info("Training on %s for %d steps.", ranks.device, plan.total_steps)
        task = make_task(plan.total_steps)
        history = run_schedule(
            task, "train", ranks, run.train_checkpoint, checkpoint_seconds, tensorboard
        )
        task.finish()
        trained_on = training_digests(images, donor, guide)
        model = Model(
            architecture, data.class_names, preprocessing, task.network, trained_on, start.parent
        )
        return conclude(model, data, validation, run, ranks, history)


def _validation_fraction(run: RunFolder, settings: TrainSettings, force: bool) -> float | None:
    """A training that the first release began goes on with all of its images."""
    begun = not force and run.train_settings.exists()
    if begun and TrainPlan.load(run.train_settings).data.content_fingerprint is None:
        return 0
    return settings.validation_fraction


def _finished(run: RunFolder) -> TrainResult | None:
    done = run.train_result.exists() and run.model.exists()
    if not done:
        return None
    size = Model.load(run.model).architecture.input_size  # A damaged one is no finished result.
    return TrainResult.load(run.train_result).replace(model=str(run.model), input_size=size)
