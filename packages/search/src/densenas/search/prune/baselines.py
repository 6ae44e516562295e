"""What a subnet must beat: random subnets, and the whole, shrunk to fit."""

from functools import cache, partial
from pathlib import Path

import numpy as np

from densenas.core.errors import log
from densenas.core.networks.model import Model
from densenas.core.networks.tensor_files import load_tensors
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice, Costs, Encoding
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, rising_sizes, side_of
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import stored_identity
from densenas.latency.timer import Timer
from densenas.search.method import TOLERANCE, measured_alone_ms
from densenas.search.prune.subnets import Subnets, routes_for
from densenas.search.records import Contender, Kind, SearchResult, SupernetHeader
from densenas.search.select.cost_model import CostModel


def random_subnets(
    encoding: Encoding, costs: Costs, window: tuple[float, float], count: int, seed: int
) -> list[Choice]:
    """For a pretrained space: any route that can cost that much, and then any ops along it."""
    rng, middle, found = np.random.default_rng(seed), sum(window) / 2, []
    routes = routes_for(encoding, costs, middle)
    for route in rng.integers(len(routes), size=30 * count):
        [choice] = Distribution(encoding).along(routes[route]).sample_near(costs, middle, rng)
        if window[0] <= costs.of(choice) <= window[1] and choice not in found:
            found.append(choice)
            if len(found) == count:
                break
    return found


def choose_inside_parent(
    run: RunFolder,
    found: Architecture,
    cost_model: CostModel,
    randoms: int,
    seed: int,
    timer: Timer | None,
) -> list[Contender]:
    """Random subnets of the parent, with their fitted weights, and the whole one, shrunk to fit.

    The whole parent gets the search's whole budget. Without a `timer`, only the table's sizes.
    """
    table, encoding, space = cost_model.table, cost_model.encoding, cost_model.encoding.space
    assert isinstance(space, ParentSpace)
    measured_ms, teacher = cache(partial(measured_alone_ms, timer)), RunFolder(run.teacher)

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

    tuned = Model.load(teacher.model)
    cost, subnets = predicted(found) or 0.0, Subnets(encoding)
    subnets.load_state_dict(load_tensors(run.supernet, SupernetHeader)[1])
    chosen = [contender("found", "found", found, run.initial)]
    window = (1 - TOLERANCE) * cost, (1 + TOLERANCE) * cost
    for number, choice in enumerate(
        random_subnets(encoding, cost_model.near(cost), window, randoms, seed), 1
    ):
        network = encoding.architecture(choice)
        path = (
            run.compare
            / f"random-{short_hash(stored_identity(run.supernet) + str(choice))}.safetensors"
        )
        tuned.with_subnet(network, subnets.inherit(choice)).save(path)
        chosen.append(contender(f"random {number}", "random", network, path))

    largest_px = max(224, round(side_of(space.input_size)))
    sizes = rising_sizes(space.input_size, range(32, largest_px + 1, 8))
    parent = tuned.architecture
    wholes = [
        parent.replace(input_size=s) for s in (sizes if timer or not table else space.input_sizes)
    ]
    budget = SearchResult.load(run.search_result).target or cost
    whole = largest_that_fits(
        wholes, lambda n: measured_ms(n) or predicted(space.parent(n.input_size)) or 0, budget
    )
    if whole is None:
        log.info("The whole parent is over the budget at each size, so the smallest is compared.")
        whole = wholes[0]
    name = "whole parent at {}x{}".format(*whole.input_size)
    return [
        *chosen,
        contender(name, "parent", whole, teacher.initial),
        contender(f"{name}, distilled", "distilled-parent", whole, teacher.model),
    ]
