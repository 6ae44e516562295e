"""Training the found network beside its baselines, with one recipe."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.networks.devices import without_tf32
from densenas.core.networks.model import Model
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.data.dataset import Data
from densenas.data.loader import Loader
from densenas.data.released_splits import split_as
from densenas.data.sources import suitable_space
from densenas.latency.backends import BACKENDS
from densenas.latency.measuring.devices import table_backend, timer_for
from densenas.latency.measuring.measurement import measure_under
from densenas.latency.tables.table import Table, table_of
from densenas.search.records import Comparison, Contender, SearchPlan, refuse_unsearched
from densenas.search.registry import method_for
from densenas.search.select.cost_model import CostModel
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.plans import data_for, data_records
from densenas.train.engine.recipe import IMAGE_SETTINGS
from densenas.train.evaluation.test_images import seen_by
from densenas.train.inheritance import recipe_of
from densenas.train.records import TrainPlan, TrainSettings
from densenas.train.run_images import RunImages
from densenas.train.stage import train
from densenas.train.tasks import task_for
from densenas.train.teachers.classifier import load_classifier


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
    refuse_unsearched(folder)
    if settings.max_minutes:
        raise DensenasError("A time limit gives each network another schedule. Give --epochs.")
    if randoms < 0 or seeds < 1:
        raise DensenasError("Give --randoms 0 or more, and --seeds 1 or more.")
    data = split_as(data_for(folder, data), data_records(folder))
    classes, ranks, work = len(data.class_names), Distributed.join(device, workers), folder.compare
    found = Architecture.load(folder.architecture).replace(classes=classes)
    space = SearchPlan.load(folder.search_settings).space.adapt(classes=classes)
    cost_model = CostModel(Encoding(space), table_of(folder))

    def line_up() -> Comparison:
        # Kept, since measuring again could give MobileNetV2 another width.
        path = (
            work / f"contenders-{short_hash(f'{found} {randoms} {settings.seed} {measure}')}.json"
        )
        if force or not path.exists():
            with ExitStack() as stack:
                timer = None
                if cost_model.table and cost_model.can_measure(measure):
                    timer = timer_for(
                        stack.enter_context(table_backend(cost_model.table)), cost_model.table
                    )
                chosen = method_for(space).contenders(
                    folder, found, cost_model, randoms, settings.seed, timer
                )
            Comparison(settings=settings, contenders=tuple(chosen)).save(path)
        return Comparison.load(path)

    contenders, trained = ranks.decide(line_up).contenders, []
    shared = settings.resolved(earlier=(recipe_of(folder) or settings).values_of(IMAGE_SETTINGS))
    photos = suitable_space(data) != "small"
    for number, one in enumerate(contenders, 1):
        log.info("Network %d of %d: %s", number, len(contenders), one.name)
        results = []
        for seed in range(settings.seed, settings.seed + seeds):
            recipe = shared.replace(seed=seed).completed()
            how = partial(train, data=data, device=device, workers=workers, force=force)
            if one.start is None:
                out = ranks.decide(partial(_folder_for, work, one.architecture, recipe))
                results.append(how(one.architecture, settings=recipe, out=out))
                continue
            start, size = folder.path / one.start, one.architecture.input_size
            teacher = (
                None if one.kind == "parent" else load_classifier(RunFolder(folder.teacher).model)
            )
            # With every setting given, no network keeps those of the run that it is from.
            preset = "distil" if teacher else "pretrained"
            recipe = TrainSettings(
                **dict(
                    recipe.resolved(
                        None, None, preset, photos, ranks.is_one_cpu, task_for(data).RECIPES
                    )
                )
            )
            out = _folder_from(work, one, start, settings.replace(seed=seed), recipe)
            results.append(
                how(settings=recipe, init=start, input_size=size, teacher=teacher, out=out)
            )
        one = one.scored(results)
        if cost_model.table and cost_model.table.conditions.int8_form:
            models = [result.model for result in results]
            one = ranks.decide(partial(in_int8, one, models, data, cost_model.table, ranks.alone))
        trained.append(one)
    comparison = Comparison(
        settings=settings,
        batch_size=cost_model.table.conditions.batch_size if cost_model.table else None,
        contenders=tuple(trained),
    )
    if ranks.leads:
        comparison.save(folder.comparison)
    return comparison
