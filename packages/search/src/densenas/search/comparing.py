"""Training the found network beside its baselines, with one recipe."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from densenas.core.errors import DensenasError, log
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.cache import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.core.storage.writing import StrPath
from densenas.latency.measuring.devices import table_backend, timer_for
from densenas.latency.tables.table import table_of
from densenas.search.comparison.int8 import in_int8
from densenas.search.comparison.records import Comparison, Contender
from densenas.search.data.dataset import Data
from densenas.search.data.loading import suitable_space
from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.recipe import IMAGE_SETTINGS
from densenas.search.engine.stages import data_for, data_records
from densenas.search.methods import method_for
from densenas.search.supernet.records import SearchPlan, refuse_unsearched
from densenas.search.training.inheriting import recipe_of
from densenas.search.training.records import TrainPlan
from densenas.search.training.settings import TrainSettings
from densenas.search.training.stage import train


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
    data = data_for(folder, data).split_as(data_records(folder))
    classes, ranks, work = len(data.class_names), Distributed.join(device, workers), folder.compare
    found = Architecture.load(folder.architecture).replace(classes=classes)
    space = SearchPlan.load(folder.search_settings).space.adapt(classes=classes)
    pricing = Pricing(Encoding(space), table_of(folder))

    def line_up() -> Comparison:
        # Kept, since measuring again could give MobileNetV2 another width.
        path = (
            work / f"contenders-{short_hash(f'{found} {randoms} {settings.seed} {measure}')}.json"
        )
        if force or not path.exists():
            with ExitStack() as stack:
                timer = None
                if pricing.table and pricing.can_measure(measure):
                    timer = timer_for(
                        stack.enter_context(table_backend(pricing.table)), pricing.table
                    )
                chosen = method_for(space).contenders(
                    folder, found, pricing, randoms, settings.seed, timer
                )
            Comparison(settings=settings, contenders=tuple(chosen)).save(path)
        return Comparison.load(path)

    contenders, trained = ranks.decide(line_up).contenders, []
    shared = settings.keeping(recipe_of(folder) or settings, IMAGE_SETTINGS)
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
            teacher = None if one.kind == "parent" else RunFolder(folder.teacher).model
            # With every setting given, no network keeps those of the run that it is from.
            recipe = TrainSettings(
                **dict(recipe.based_on("distil" if teacher else "pretrained", photos))
            )
            out = _folder_from(work, one, start, settings.replace(seed=seed), recipe)
            results.append(
                how(settings=recipe, init=start, input_size=size, teacher=teacher, out=out)
            )
        top1, balanced = [r.top1 for r in results], [r.balanced_top1 for r in results]
        one = one.replace(top1=top1, balanced_top1=balanced)
        if pricing.table and pricing.table.conditions.int8_form:
            models = [result.model for result in results]
            one = ranks.decide(partial(in_int8, one, models, data, pricing.table, ranks.alone))
        trained.append(one)
    comparison = Comparison(
        settings=settings,
        batch_size=pricing.table.conditions.batch_size if pricing.table else None,
        contenders=tuple(trained),
    )
    if ranks.leads:
        comparison.save(folder.comparison)
    return comparison
