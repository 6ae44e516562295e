"""Training the found network beside its baselines, with one recipe."""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, Literal

from densenas.core.arch import Architecture
from densenas.core.errors import DensenasError
from densenas.core.files import Document, Record, StrPath, short_hash
from densenas.core.layout import Layout
from densenas.core.progress import log
from densenas.core.run import RunFolder
from densenas.latency.measurement import table_backend, timer_for
from densenas.latency.table import table_of
from densenas.latency.timer import Timer
from densenas.search.comparison.baselines import (
    estimator,
    mobilenet_for,
    random_networks,
    stride_patterns,
    widest_mobilenet,
)
from densenas.search.data.images import Data
from densenas.search.data.loading import load_data
from densenas.search.derivation.pricing import Pricing
from densenas.search.engine.distributed import Distributed
from densenas.search.engine.stages import data_of_run, data_records
from densenas.search.supernet.records import SearchPlan
from densenas.search.training.settings import TrainSettings
from densenas.search.training.training import TrainPlan, train

# How far a baseline's cost may be from the found network's.
_TOLERANCE = 0.025
_MEASURE_SECONDS = 2.0
Kind = Literal["found", "random", "mobilenet-v2"]


class Contender(Record):
    """`top1` holds the test accuracy for each training seed. The table cannot price MobileNetV2:
    where that is not measured, its `predicted_ms` is a rough estimate from its size.
    """

    name: str
    kind: Kind
    architecture: Architecture
    macs: int
    params: int
    predicted_ms: float | None
    measured_ms: float | None
    top1: tuple[float, ...] = ()
    balanced_top1: tuple[float, ...] = ()


class Comparison(Document):
    FORMAT: ClassVar[str] = "densenas-comparison"

    settings: TrainSettings
    batch_size: int | None = None
    contenders: tuple[Contender, ...]


def choose_contenders(
    found: Architecture, pricing: Pricing, randoms: int, seed: int, timer: Timer | None
) -> list[Contender]:
    """With a `timer` on the table's device, MobileNetV2 is fitted by measurement."""
    table = pricing.table
    estimate = estimator(table) if table else lambda network: network.macs / 1e6

    @cache
    def measured_ms(network: Architecture) -> float | None:
        if timer is None:
            return None
        job = timer.job(network.whole)
        timer.time([job], _MEASURE_SECONDS)
        return timer.timings([job.key])[job.key].ms

    def contender(name: str, kind: Kind, network: Architecture) -> Contender:
        predicted_ms = None
        if table and kind != "mobilenet-v2":
            predicted_ms = table.total_ms(network)
        elif table and timer is None:
            predicted_ms = estimate(network)
        return Contender(
            name=name,
            kind=kind,
            architecture=network,
            macs=network.macs,
            params=network.params,
            predicted_ms=predicted_ms,
            measured_ms=measured_ms(network),
        )

    cost = table.total_ms(found) if table else found.macs / 1e6
    window = (1 - _TOLERANCE) * cost, (1 + _TOLERANCE) * cost
    drawn = random_networks(pricing.layout, pricing.costs, window, randoms, seed, [found])
    chosen = [contender("found", "found", found)]
    chosen += [contender(f"random {n}", "random", network) for n, network in enumerate(drawn, 1)]
    most = (1 + 2 * _TOLERANCE) * (measured_ms(found) or cost)

    def cost_of(network: Architecture) -> float:
        return measured_ms(network) or estimate(network)

    patterns = stride_patterns(found.input_size)
    fitting = {s: widest for s in patterns if (widest := widest_mobilenet(found, s, cost_of, most))}
    if not fitting:
        log.info("No MobileNetV2 is as fast as the found network, so the fastest is compared.")
        fitting = {patterns[-1]: (mobilenet_for(found, patterns[-1], 0.02), 0.02)}
    for strides, (network, width) in fitting.items():
        name = f"MobileNetV2 {width:.2f}, strides {''.join(map(str, strides))}"
        chosen.append(contender(name, "mobilenet-v2", network))
    return chosen


def _folder_for(work: Path, network: Architecture, recipe: TrainSettings) -> Path:
    """Found by what it holds: the hash in its name would change with any new setting."""
    for path in sorted(work.glob("*/train-settings.json")):
        plan = TrainPlan.load(path)
        if network.same_body(plan.architecture) and plan.settings == recipe:
            return path.parent
    return work / short_hash(network.model_dump_json() + recipe.model_dump_json())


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
        settings: The recipe for every network.
        randoms: How many random networks of the same latency to train.
        seeds: How often to train each network.
        measure: Time networks if the table's device is at hand.
        device: Where torch works: `cpu`, `cuda` or `cuda:N`. By default a GPU, if there is one.
        workers: Processes that decode images. By default, their number follows the cores.
        force: Replace an earlier result.

    Returns:
        Each network's latency and accuracy.

    Raises:
        DensenasError: The search is unfinished, or the settings have a time limit.
    """
    folder, settings = RunFolder(run), settings or TrainSettings()
    if not folder.search_result.exists():
        raise DensenasError(f"{folder.path} holds no finished search. Run `search run` first.")
    if settings.max_minutes:
        raise DensenasError("A time limit gives each network another schedule. Give --epochs.")
    if randoms < 0 or seeds < 1:
        raise DensenasError("Give --randoms 0 or more, and --seeds 1 or more.")
    data = load_data(data_of_run(folder) if data is None else data).split_as(data_records(folder))
    classes, ranks, work = len(data.class_names), Distributed.join(device, workers), folder.compare
    found = Architecture.load(folder.architecture).replace(classes=classes)
    space = SearchPlan.load(folder.search_settings).space.adapt(classes=classes)
    pricing = Pricing(Layout(space), table_of(folder))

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
                chosen = choose_contenders(found, pricing, randoms, settings.seed, timer)
            Comparison(settings=settings, contenders=tuple(chosen)).save(path)
        return Comparison.load(path)

    contenders, trained = ranks.decide(line_up).contenders, []
    for number, one in enumerate(contenders, 1):
        log.info("Network %d of %d: %s", number, len(contenders), one.name)
        results = []
        for seed in range(settings.seed, settings.seed + seeds):
            recipe = settings.replace(seed=seed)
            out = ranks.decide(partial(_folder_for, work, one.architecture, recipe))
            results.append(
                train(
                    one.architecture, data, recipe, out, device=device, workers=workers, force=force
                )
            )
        top1, balanced = [r.top1 for r in results], [r.balanced_top1 for r in results]
        trained.append(one.replace(top1=top1, balanced_top1=balanced))
    comparison = Comparison(
        settings=settings,
        batch_size=pricing.table.conditions.batch_size if pricing.table else None,
        contenders=tuple(trained),
    )
    if ranks.leads:
        comparison.save(folder.comparison)
    return comparison
