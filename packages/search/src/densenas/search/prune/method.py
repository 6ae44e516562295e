"""Pruning behind the interface of a method."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.tensor_files import tensor_bytes
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import write_atomic
from densenas.latency.measuring.measurement import measure_under
from densenas.search.method import Method
from densenas.search.outline import Brief, Outline, Scout
from densenas.search.prune.baselines import choose_inside_parent
from densenas.search.prune.finalists import FinalistRanker
from densenas.search.prune.importance import sort_channels
from densenas.search.prune.necks import fit_necks
from densenas.search.prune.outlines import outlines, parent_scouts
from densenas.search.prune.reconstruction import fit_heads, fit_layers, take_weights
from densenas.search.prune.sensitivity import sensitivities
from densenas.search.prune.subnets import Subnets, routes_by_size, routes_for, whole_choice
from densenas.search.prune.teacher import fine_tune, load_parent, parent_to_tune, teachers_recipe
from densenas.search.records import SupernetHeader
from densenas.search.select.candidates import Candidates
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem
from densenas.search.select.ranking import LossRanker
from densenas.search.select.viterbi import WINDOW, Limits, best_within, scores
from densenas.train.engine.lengths import wanted_steps
from densenas.train.run import Run

_BATCH, _SORTING_BATCHES, _FITTING_BATCHES, _REFITTING_BATCHES, _PROBE_BATCHES = 32, 12, 24, 4, 2
# A short training has this share of the steps of the parent's fine-tuning, within these limits.
_FINALISTS_SHARE, _FINALISTS_STEPS = 1 / 24, (2, 48)
_BUDGETS_WITHOUT_TARGET, _TEACHERS_TIMING_S = 6, 3.0
# Subnets differ by less than the noise of a small batch's statistics.
_RANKING_BATCH, _BATCHES_PER_CANDIDATE = 64, 6


class _SubnetCandidates(Candidates):
    def within(
        self, cost_model: CostModel, target: float | None, high: float, limits: Limits
    ) -> tuple[list[Choice], list[str]]:
        """α cannot compare sizes or exits, so each route's best goes on to be ranked."""
        encoding, costs = cost_model.encoding, cost_model.near(high)
        low, every = 0 if limits else WINDOW * high, [*limits, *cost_model.beyond(costs, high)]
        found = []
        for route in routes_for(encoding, costs, high):
            whole = whole_choice(encoding, route)
            if all(each.of(whole) <= most for each, most in ((costs, high), *every)):
                found.append(whole)
            else:
                found += best_within(self.distribution.along(route), costs, low, high, 1, every)
        found = sorted(found, key=scores(self.distribution).of, reverse=True)[: self.count]
        return (found, []) if found else super().within(cost_model, target, high, limits)

    def unbudgeted(self, cost_model: CostModel) -> list[Choice]:
        """Some from the whole range. The ranking then weighs their loss against their cost."""
        budgets = np.geomspace(
            1.05 * cost_model.lowest, cost_model.highest, _BUDGETS_WITHOUT_TARGET
        )
        found = (self.within(cost_model, most, most, ())[0] for most in budgets.tolist())
        return list(dict.fromkeys(choice for some in found for choice in some))


def _cut_up(problem: Problem, tuned: Model) -> tuple[Subnets, SupernetHeader]:
    """Sorts the channels by importance, reconstructs each slice, and measures its sensitivity."""
    task, encoding, loader = problem.run.task, problem.encoding, problem.loaders_alone[0]
    subnets, network = (
        loader.ranks.place(Subnets(encoding)),
        loader.ranks.copy_of(tuned.network).train(),
    )
    routes = (by_size := routes_by_size(encoding))[len(by_size) // 2]
    whole = whole_choice(encoding, routes[0])
    drawn = islice(
        loader.shuffled(_BATCH // task.DETAIL**2, problem.settings.seed + 3), _FITTING_BATCHES
    )
    batches = [(subnets.sized(x, whole), y) for x, y in drawn]
    order = sort_channels(task, tuned.architecture, network, batches[:_SORTING_BATCHES])
    images = [x for x, _ in batches]
    rectified = tuned.architecture.body != subnets.space.parent().body
    with torch.no_grad():
        take_weights(subnets, network, whole, routes)
        fit_layers(subnets, network, whole, torch.cat(images[:_REFITTING_BATCHES]), rectified)
        fit_endings = fit_necks if subnets.space.finds_boxes else fit_heads
        fit_endings(task, subnets, routes, images, network, rectified)
        alpha = sensitivities(task, subnets, whole, torch.cat(images[-_PROBE_BATCHES:]))
    # With this β, every route is as likely as any other.
    onward = encoding.fold(np.zeros(len(encoding.edges)), np.logaddexp.reduce)
    return subnets, SupernetHeader(
        alpha=alpha.tolist(),
        beta=onward[encoding.targets].tolist(),
        target=problem.target,
        preprocessing=problem.preprocessing,
        channel_order=order,
    )


class _WholeCandidates(Candidates):
    def within(
        self, cost_model: CostModel, target: float | None, high: float, limits: Limits
    ) -> tuple[list[Choice], list[str]]:
        """The whole parent at the largest size that fits."""
        encoding = cost_model.encoding
        wholes = [whole_choice(encoding, own) for own, *_ in routes_by_size(encoding)]
        return [largest_that_fits(wholes, cost_model.of, high) or wholes[0]], []


def _stored_subnets(problem: Problem, tuned: Model) -> tuple[Subnets, SupernetHeader]:
    log.info("Sorting the parent's channels, and trying each change to its layers.")
    subnets, header = _cut_up(problem, tuned)
    write_atomic(problem.run.folder.supernet, tensor_bytes(header, subnets.state_dict()))
    return subnets, header


def _candidates(
    problem: Problem, steps: int, subnets: Subnets, header: SupernetHeader, tuned: Model
) -> Candidates:
    settings, cost_model = problem.settings, problem.cost_model

    def penalty(choice: Choice) -> float:
        return (settings.cost_weight or 0) * math.log(cost_model.of(choice), settings.cost_base)

    ranker = LossRanker(
        problem,
        subnets,
        lambda _, candidates: _BATCHES_PER_CANDIDATE * candidates,
        _RANKING_BATCH // problem.run.task.DETAIL**2,
        problem.run.task.OUTPUT_SCALES,
        penalty,
    )
    found = header.distribution(cost_model.encoding)
    brief_steps = int(np.clip(_FINALISTS_SHARE * steps, *_FINALISTS_STEPS))
    finalists = FinalistRanker(problem, subnets, tuned, brief_steps, ranker)
    return _SubnetCandidates(
        found, finalists if problem.target else ranker, settings.candidates, tuned
    )


class Pruning(Method[ParentSpace]):
    PRESET = "pretrained"
    STAGE = "Fine-tuning the parent"

    def outlines(self, brief: Brief) -> Iterator[Outline]:
        return outlines(self.space, brief)

    def scouts(self, brief: Brief) -> list[Scout]:
        return parent_scouts(self.space, brief)

    def parent(self, run: Run) -> Model:
        return load_parent(run, self.space)

    def steps(self, problem: Problem, usual: bool) -> int:
        """Those of the parent's fine-tuning, whose own plan says if it took other steps."""
        if problem.settings.paths == "all" or not problem.settings.share_weights:
            raise DensenasError(
                "A pretrained network is pruned, and has no supernet. Remove --preset paper, or "
                "choose another space."
            )
        return wanted_steps(teachers_recipe(problem.settings), problem.loaders[0])

    def search(self, problem: Problem, steps: int) -> Candidates | None:
        run, tuned, table = problem.run, fine_tune(problem, steps), problem.cost_model.table
        if not run.ranks.leads:
            return None
        subnets, header = _stored_subnets(problem, tuned)
        if problem.measuring:  # So that a report can show what the budget cost.
            whole = tuned.architecture.whole
            timed = measure_under(table, lambda b: b.load_budgeted(whole), None, _TEACHERS_TIMING_S)
            timed.save(RunFolder(run.folder.teacher).measurement)
        return _candidates(problem, steps, subnets, header, tuned)

    def reopen(
        self, problem: Problem, steps: int, header: SupernetHeader, weights: dict[str, Tensor]
    ) -> Candidates:
        (subnets := Subnets(problem.encoding)).load_state_dict(weights)
        tuned = Model.load(RunFolder(problem.run.folder.teacher).model)
        return _candidates(problem, steps, problem.run.ranks.place(subnets), header, tuned)

    def whole(self, problem: Problem) -> Candidates:
        parent_to_tune(problem).save(problem.run.folder.initial)
        return _WholeCandidates(Distribution(problem.cost_model.encoding), None, 1)

    def prepare(self, problem: Problem, tuned: Model) -> None:
        _stored_subnets(problem, tuned)

    contenders = staticmethod(choose_inside_parent)
