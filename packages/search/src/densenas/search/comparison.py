"""Training the found network beside its baselines, with one recipe."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.data.batches.loader import Loader
from densenas.data.released_splits import split_as
from densenas.data.sets.dataset import Data
from densenas.data.sources import has_photos
from densenas.latency.backends import BACKENDS
from densenas.latency.measuring.devices import table_backend, timer_for
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.tables.table import Table, table_of
from densenas.search.finished import FinishedSearch
from densenas.search.records import Comparison, Contender
from densenas.search.registry import method_for
from densenas.search.select.cost_model import CostModel
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.plans import data_for, data_records
from densenas.train.engine.recipe import IMAGE_SETTINGS, TIME_LIMIT
from densenas.train.evaluation.test_images import seen_by
from densenas.train.inheritance import recipe_of
from densenas.train.records import TrainPlan, TrainSettings
from densenas.train.run import Run
from densenas.train.run_images import RunImages
from densenas.train.stage import train
from densenas.train.tasks import task_for
from densenas.train.teachers.predictor import load_predictor


def in_int8(
    one: Contender, models: Sequence[str], data: Data, table: Table, ranks: Distributed
) -> Contender:
    """`models` has one for each seed. The latency is that of the one with most layers in FP32."""
    form, scores, networks = table.conditions.int8_form, [], []
    assert form is not None
    for path in models:
        images = RunImages(Path(path).parent, data, str(ranks.device), ranks.workers)
        networks.append(network := images.quantized(model := Model.load(path), form))
        loader = Loader(seen_by(model).new_among(data.test), model.preprocessing, ranks)
        scores.append(task_for(data).evaluate(ranks.place(network), loader, model.class_names))
    one = one.scored(scores)
    if not (slowest := max(networks, key=lambda network: len(network.floats))).floats:
        return one
    measured_ms = None
    if one.measured_ms is not None:
        graph = BACKENDS[table.conditions.backend].FORMAT.write(
            one.architecture.whole,
            slowest.weights,
            table.conditions.batch_size,
            int8=slowest.quantization,
        )
        measured_ms = measure_under(table, lambda b: b.load_graph(graph)).measured_ms
        measured_ms = measured_ms and measured_ms + table.frame_cost_ms(
            one.architecture.input_shape
        )
    return one.replace(predicted_ms=None, measured_ms=measured_ms)


def _folder_for(work: Path, network: Architecture, recipe: TrainSettings) -> Path:
    """Found by what it holds: the hash in its name would change with any new setting."""
    for path in sorted(work.glob("*/train-settings.json")):
        plan = TrainPlan.load(path)
        if network.same_body(plan.architecture) and plan.settings == recipe:
            return path.parent
    return work / short_hash(network.model_dump_json() + recipe.model_dump_json())


def _folder_from(
    work: Path, one: Contender, start: Path, given: TrainSettings, recipe: TrainSettings
) -> Path:
    """Named after the settings that were `given`, unless that one holds another `recipe`."""
    network = f"{stored_identity(start)} {one.architecture.input_size}"
    keys = (f"{network} {json.dumps(each.given, sort_keys=True)}" for each in (given, recipe))
    paths = [work / f"{one.kind}-{short_hash(key)}" for key in keys]
    plan = RunFolder(paths[0]).train_settings
    return paths[plan.exists() and TrainPlan.load(plan).settings != recipe]


def _line_up(run: Run, settings: TrainSettings, randoms: int, measure: bool) -> Comparison:
    """It is kept, since measuring again could give MobileNetV2 another width."""
    folder, classes = run.folder, len(run.data.class_names)
    finished = FinishedSearch(folder.path, None, measure)
    finished.prepare(run.data, run.ranks)
    found, table = Architecture.load(folder.architecture), finished.cost_model.table
    found, space = found.replace(classes=classes), finished.space.adapt(classes=classes)
    key = short_hash(f"{found} {randoms} {settings.seed} {measure}")
    path = folder.compare / f"contenders-{key}.json"
    if run.force or not path.exists():
        with table_backend(table) if table and finished.measuring else nullcontext() as backend:
            timer = timer_for(backend, table) if backend else None
            chosen = method_for(space).contenders(
                folder, found, CostModel(Encoding(space), table), randoms, settings.seed, timer
            )
        line_up = Comparison(settings=settings, contenders=tuple(chosen))
        line_up.save(path)
    return Comparison.load(path)


def _trained(run: Run, one: Contender, given: TrainSettings, device: str | None) -> Any:
    folder, ranks = run.folder, run.ranks
    earlier = (recipe_of(folder) or given).values_of(IMAGE_SETTINGS)
    recipe = given.resolved(earlier=earlier).completed()
    how = partial(train, data=run.data, device=device, workers=ranks.workers, force=run.force)
    if one.start is None:
        out = ranks.decide(partial(_folder_for, folder.compare, one.architecture, recipe))
        return how(one.architecture, settings=recipe, out=out)
    start, size = folder.path / one.start, one.architecture.input_size
    teacher = None if one.kind == "parent" else load_predictor(RunFolder(folder.teacher).model)
    preset, photos = "distil" if teacher else "pretrained", has_photos(run.data)
    recipe = recipe.resolved(None, None, preset, photos, ranks.is_one_cpu, run.task.RECIPES)
    # With every setting given, no network keeps those of the run that it is from.
    recipe = TrainSettings(**dict(recipe))
    out = _folder_from(folder.compare, one, start, given, recipe)
    return how(settings=recipe, init=start, input_size=size, teacher=teacher, out=out)


@without_tf32()
def compare(
    run: StrPath = "run",
    data: StrPath | Data | None = None,
    settings: TrainSettings | None = None,
    *,
    randoms: int = 4,
    seeds: int = 1,
    measure: bool = True,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
) -> Comparison:
    """Train the found network beside its baselines, with one recipe.

    The same call continues an interrupted comparison.

    Args:
        run: The folder of a finished search.
        data: The images, or what `load_data` takes. By default, those of the run.
        settings: The recipe for every network. By default, images are augmented and balanced as in
            the run.
        randoms: How many random networks of the same latency to train.
        seeds: How often to train each network.
        measure: Time networks if the table's device is at hand.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.

    Returns:
        Each network's latency and accuracy. With an INT8 table, both are those in INT8.

    Raises:
        DensenasError: The search is unfinished, or the settings have a time limit.
    """
    folder, settings = RunFolder(run), settings or TrainSettings()
    if not folder.search_result.exists():
        raise DensenasError(f"{folder.path} holds no finished search. Run `search run` first.")
    if settings.given.get(TIME_LIMIT):
        raise DensenasError("A time limit gives each network another schedule. Give --epochs.")
    if randoms < 0 or seeds < 1:
        raise DensenasError("Give --randoms 0 or more, and --seeds 1 or more.")
    images = split_as(data_for(folder, data), data_records(folder))
    whole = Run(folder, images, ranks := Distributed.join(device, workers), force)
    line_up = ranks.decide(lambda: _line_up(whole, settings, randoms, measure))
    table, trained = table_of(folder), []
    for number, one in enumerate(line_up.contenders, 1):
        log.info("Network %d of %d: %s", number, len(line_up.contenders), one.name)
        each_seed = range(settings.seed, settings.seed + seeds)
        results = [_trained(whole, one, settings.replace(seed=s), device) for s in each_seed]
        one = one.scored(results)
        if table and table.conditions.int8_form:
            models = [result.model for result in results]
            one = ranks.decide(partial(in_int8, one, models, images, table, ranks.alone))
        trained.append(one)
    batch_size = table.conditions.batch_size if table else None
    comparison = Comparison(settings=settings, batch_size=batch_size, contenders=tuple(trained))
    if ranks.leads:
        comparison.save(folder.comparison)
    return comparison
