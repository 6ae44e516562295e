"""The networks that a comparison trains, each of about the same cost."""

from bisect import bisect
from functools import cache, partial
from pathlib import Path
from typing import Literal

from densenas.core.arch import Architecture
from densenas.core.files import Record, added, short_hash
from densenas.core.model import ModelHeader
from densenas.core.parent_space import ParentSpace
from densenas.core.progress import log
from densenas.core.run import RunFolder
from densenas.core.tensor_files import load_header, load_tensors, stored_identity
from densenas.latency.timer import Timer
from densenas.search.comparison.baselines import (
    estimator,
    mobilenet_for,
    random_networks,
    random_parts,
    stride_patterns,
    widest_mobilenet,
)
from densenas.search.data.proportions import rising_sizes, side_of
from densenas.search.derivation.inheriting import inherited_model
from densenas.search.derivation.pricing import Pricing
from densenas.search.derivation.records import SearchResult
from densenas.search.supernet.parent_model import ParentSupernet
from densenas.search.supernet.records import SupernetHeader

# How far a baseline's cost may be from the found network's.
_TOLERANCE = 0.025
_MEASURE_SECONDS = 2.0
Kind = Literal["found", "random", "mobilenet-v2", "parent", "distilled-parent"]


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
    # For a pretrained space: the model that training starts from, relative to the run.
    start: str | None = added(None)
    top1: tuple[float, ...] = ()
    balanced_top1: tuple[float, ...] = ()


def _measured_ms(timer: Timer | None, network: Architecture) -> float | None:
    if timer is None:
        return None
    job = timer.job(network.whole)
    timer.time([job], _MEASURE_SECONDS)
    return timer.timings([job.key])[job.key].ms


def choose_contenders(
    found: Architecture, pricing: Pricing, randoms: int, seed: int, timer: Timer | None
) -> list[Contender]:
    """With a `timer` on the table's device, MobileNetV2 is fitted by measurement."""
    table = pricing.table
    estimate = estimator(table) if table else lambda network: network.macs / 1e6

    measured_ms = cache(partial(_measured_ms, timer))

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
    drawn = random_networks(pricing.layout, pricing.near(cost), window, randoms, seed, [found])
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


def choose_inside_parent(
    run: RunFolder,
    found: Architecture,
    pricing: Pricing,
    randoms: int,
    seed: int,
    timer: Timer | None,
) -> list[Contender]:
    """Random parts of the parent, with the supernet's weights, and the whole one, shrunk to fit.

    The whole parent gets the search's whole budget. Without a `timer`, only the table's sizes.
    """
    table, layout, space = pricing.table, pricing.layout, pricing.layout.space
    assert isinstance(space, ParentSpace)
    measured_ms, teacher = cache(partial(_measured_ms, timer)), RunFolder(run.teacher)

    def predicted(network: Architecture) -> float | None:
        if table is None:
            return network.macs / 1e6
        priced = network.input_size in space.input_sizes and network.fixed == space.fixed
        return table.total_ms(network) if priced else None

    def contender(name: str, kind: Kind, network: Architecture, start: Path) -> Contender:
        return Contender(
            name=name,
            kind=kind,
            architecture=network,
            macs=network.macs,
            params=network.params,
            predicted_ms=predicted(network) if table else None,
            measured_ms=measured_ms(network),
            start=start.relative_to(run.path).as_posix(),
        )

    cost, supernet = predicted(found) or 0.0, ParentSupernet(layout)
    supernet.load_state_dict(load_tensors(run.supernet, SupernetHeader)[1])
    chosen = [contender("found", "found", found, run.initial)]
    window = (1 - _TOLERANCE) * cost, (1 + _TOLERANCE) * cost
    for number, choice in enumerate(
        random_parts(layout, pricing.near(cost), window, randoms, seed), 1
    ):
        network = layout.architecture(choice)
        path = (
            run.compare
            / f"random-{short_hash(stored_identity(run.supernet) + str(choice))}.safetensors"
        )
        inherited_model(run, network, supernet.inherit(choice)).save(path)
        chosen.append(contender(f"random {number}", "random", network, path))

    largest_px = max(224, round(side_of(space.input_size)))
    sizes = rising_sizes(space.input_size, range(32, largest_px + 1, 8))
    parent = load_header(teacher.model, ModelHeader).architecture
    wholes = [
        parent.replace(input_size=s) for s in (sizes if timer or not table else space.input_sizes)
    ]
    budget = SearchResult.load(run.search_result).target or cost
    fitting = bisect(
        wholes, budget, key=lambda n: measured_ms(n) or predicted(space.parent(n.input_size)) or 0
    )
    if not fitting:
        log.info("The whole parent is over the budget at each size, so the smallest is compared.")
    whole = wholes[max(fitting - 1, 0)]
    name = "whole parent at {}x{}".format(*whole.input_size)
    return [
        *chosen,
        contender(name, "parent", whole, teacher.initial),
        contender(f"{name}, distilled", "distilled-parent", whole, teacher.model),
    ]
