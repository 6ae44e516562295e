"""Pruning behind the interface of a method."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from densenas.core.errors import DensenasError, log
from densenas.core.networks.model import Model
from densenas.core.networks.modules import LayerModule, Layers, build_layers
from densenas.core.networks.tensor_files import tensor_bytes
from densenas.core.spaces.encoding import Choice
from densenas.core.spaces.parent import ParentSpace
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.writing import write_atomic
from densenas.core.time_limits import PRETRAINED_SEARCH_SHARE
from densenas.latency.measuring.measurement import measure_under, seconds_for_measuring
from densenas.search.forecast import Forecast, Latency, Recipes
from densenas.search.method import Method, Sizing
from densenas.search.prune.baselines import choose_inside_parent
from densenas.search.prune.forecast import FEWEST_STEPS_SHARE, forecast
from densenas.search.prune.importance import sort_channels
from densenas.search.prune.ladder import LadderRanker, build_ladder
from densenas.search.prune.necks import fit_necks
from densenas.search.prune.parent_choice import choose_parent
from densenas.search.prune.parts import Parts, routes_by_size, routes_for, whole_choice
from densenas.search.prune.reconstruction import fit_heads, fit_layers, take_weights
from densenas.search.prune.sensitivity import sensitivities
from densenas.search.prune.teacher import fine_tune, load_parent, teachers_recipe
from densenas.search.prune.trials import Trials
from densenas.search.records import SupernetHeader
from densenas.search.select.candidates import Candidates
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem
from densenas.search.select.ranking import LossRanker, SizeRanker, by_size
from densenas.search.select.viterbi import WINDOW, Limits, best_within, scores
from densenas.train.engine.loop import wanted_steps
from densenas.train.records import TrainPlan
from densenas.train.run import Run

_BATCH, _SORTING_BATCHES, _FITTING_BATCHES, _REFITTING_BATCHES, _PROBE_BATCHES = 32, 12, 24, 4, 2
# A short training has this share of the steps of the parent's fine-tuning, within these limits.
_TRIAL_SHARE, _TRIAL_STEPS = 1 / 24, (2, 48)
_UNSEARCHED_CANDIDATES, _BUDGETS_WITHOUT_TARGET = 10, 6
# Parts differ by less than the noise of a small batch's statistics.
_RANKING_BATCH, _BATCHES_PER_CANDIDATE = 64, 6


class _PartCandidates(Candidates):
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


def _cut_up(problem: Problem, tuned: Model) -> tuple[Parts, SupernetHeader]:
    """Sorts the channels by importance, reconstructs each part, and measures its sensitivity."""
    task, encoding, loader = problem.run.task, problem.encoding, problem.loaders_alone[0]
    parts, network = (
        loader.ranks.place(Parts(encoding)),
        loader.ranks.copy_of(tuned.network).train(),
    )
    routes = (by_size := routes_by_size(encoding))[len(by_size) // 2]
    whole = whole_choice(encoding, routes[0])
    drawn = islice(
        loader.shuffled(_BATCH // task.DETAIL**2, problem.settings.seed + 3), _FITTING_BATCHES
    )
    batches = [(parts.sized(x, whole), y) for x, y in drawn]
    order = sort_channels(task, tuned.architecture, network, batches[:_SORTING_BATCHES])
    images = [x for x, _ in batches]
    rectified = tuned.architecture.body != parts.space.parent().body
    with torch.no_grad():
        take_weights(parts, network, whole, routes)
        fit_layers(parts, network, whole, torch.cat(images[:_REFITTING_BATCHES]), rectified)
        fit_endings = fit_necks if parts.space.finds_boxes else fit_heads
        fit_endings(task, parts, routes, images, network, rectified)
        alpha = sensitivities(task, parts, whole, torch.cat(images[-_PROBE_BATCHES:]))
    # With this β, every route is as likely as any other.
    onward = encoding.fold(np.zeros(len(encoding.edges)), np.logaddexp.reduce)
    return parts, SupernetHeader(
        alpha=alpha.tolist(),
        beta=onward[encoding.targets].tolist(),
        target=problem.target,
        preprocessing=problem.preprocessing,
        channel_order=order,
    )


def _with_spaces_ending(problem: Problem) -> Model:
    """A classifier that is to find boxes gets a new neck and a new head."""
    parent, space = problem.parent, problem.encoding.space
    assert parent is not None
    if parent.architecture.finds_boxes == space.finds_boxes:
        return parent
    ended = parent.architecture.replace(tail_op=space.tail_op, tail_width=space.tail_width)
    new = build_layers(ended.whole.layers[-2:], ended.norm_eps)
    return replace(parent, architecture=ended, network=Layers(*[*parent.network][:-2], *new))


@torch.no_grad()
def _untuned_part(problem: Problem, parent: Model, choice: Choice) -> nn.Sequential:
    """That network with the weights of a parent that was not fine-tuned, and a head of zeros."""
    encoding, loader = problem.encoding, problem.loaders_alone[0]
    architecture, network = encoding.architecture(choice), loader.ranks.copy_of(parent.network)
    if architecture.body != parent.architecture.body:
        parts = loader.ranks.place(Parts(encoding))
        own, routes = parts.space.parent(), routes_by_size(encoding)[0]
        network[-1] = LayerModule(own.whole.layers[-1], architecture.norm_eps)
        whole, batches = whole_choice(encoding, routes[0]), loader.shuffled(_BATCH, 0)
        images = [parts.sized(x, whole) for x, _ in islice(batches, _REFITTING_BATCHES)]
        take_weights(parts, loader.ranks.place(network).train(), whole, routes)
        fit_layers(parts, network, whole, torch.cat(images), parent.architecture.body != own.body)
        network = parts.inherit(choice)
    network[-1] = head = LayerModule(architecture.whole.layers[-1], architecture.norm_eps)
    for parameter in head.parameters():
        parameter.zero_()
    return network.eval()


def _trials(problem: Problem, parts: Parts, tuned: Model) -> Trials:
    taught = TrainPlan.load(RunFolder(problem.run.folder.teacher).train_settings).total_steps
    return Trials(problem, parts, tuned, int(np.clip(_TRIAL_SHARE * taught, *_TRIAL_STEPS)))


def _with_ladder(
    problem: Problem, parts: Parts, header: SupernetHeader, tuned: Model
) -> SupernetHeader:
    candidates = _candidates(problem, parts, header, tuned)

    def within(budget: float) -> list[Choice]:
        return candidates.within(problem.cost_model, budget, budget, ())[0]

    return header.replace(ladder=build_ladder(_trials(problem, parts, tuned), within))


def _candidates(problem: Problem, parts: Parts, header: SupernetHeader, tuned: Model) -> Candidates:
    settings, cost_model = problem.settings, problem.cost_model

    def penalty(choice: Choice) -> float:
        return (settings.cost_weight or 0) * math.log(cost_model.of(choice), settings.cost_base)

    ranker = LossRanker(
        problem,
        parts,
        lambda _, candidates: _BATCHES_PER_CANDIDATE * candidates,
        _RANKING_BATCH // problem.run.task.DETAIL**2,
        problem.run.task.OUTPUT_SCALES,
        penalty,
    )
    found = header.distribution(cost_model.encoding)
    by_rungs = LadderRanker(header.ladder, _trials(problem, parts, tuned), ranker)
    return _PartCandidates(
        found, by_rungs if problem.target else ranker, settings.candidates, tuned
    )


class Pruning(Method[ParentSpace]):
    PRESET = "pretrained"
    TIME_SHARE = PRETRAINED_SEARCH_SHARE

    def space_for_budget(self, run: Run, sizing: Sizing) -> ParentSpace:
        return choose_parent(run, self.space, sizing)

    def forecast(self, run: Run, recipes: Recipes, latency_ms: Latency | None) -> Forecast:
        return forecast(self.space, run, recipes, latency_ms)

    def parent(self, run: Run) -> Model:
        return load_parent(run, self.space)

    def steps(self, problem: Problem, in_time: bool) -> int:
        """The parent's fine-tuning fits itself into the time, and its own plan says how."""
        if problem.settings.paths == "all" or not problem.settings.share_weights:
            raise DensenasError(
                "A pretrained network is pruned, and has no supernet. Remove --preset paper, or "
                "choose another space."
            )
        recipe = teachers_recipe(problem.settings).resolved(preset="pretrained")
        return wanted_steps(recipe, problem.loaders[0])

    def fewest_steps(self, problem: Problem) -> float:
        return max(2, FEWEST_STEPS_SHARE * self.steps(problem, in_time=False))

    def search(self, problem: Problem, steps: int) -> Candidates | None:
        run, tuned, table = problem.run, fine_tune(problem), problem.cost_model.table
        if not run.ranks.leads:
            return None
        log.info("Sorting the parent's channels, and trying each change to its layers.")
        parts, header = _cut_up(problem, tuned)
        log.info("Ranking its parts, and training the best of each input size for a few steps.")
        header = _with_ladder(problem, parts, header, tuned)
        write_atomic(run.folder.supernet, tensor_bytes(header, parts.state_dict()))
        if problem.measuring:  # So that a report can show what the budget cost.
            whole, seconds = tuned.architecture.whole, seconds_for_measuring(run.deadline_s) / 5
            timed = measure_under(table, lambda b: b.load_budgeted(whole), None, seconds)
            timed.save(RunFolder(run.folder.teacher).measurement)
        return _candidates(problem, parts, header, tuned)

    def reopen(
        self, problem: Problem, steps: int, header: SupernetHeader, weights: dict[str, Tensor]
    ) -> Candidates:
        (parts := Parts(problem.encoding)).load_state_dict(weights)
        tuned = Model.load(RunFolder(problem.run.folder.teacher).model)
        return _candidates(problem, problem.run.ranks.place(parts), header, tuned)

    def unsearched(self, problem: Problem) -> Candidates:
        names, encoding = problem.run.data.class_names, problem.cost_model.encoding
        parent = replace(
            _with_spaces_ending(problem), class_names=names, preprocessing=problem.preprocessing
        )
        ranker = SizeRanker(encoding, lambda choice: _untuned_part(problem, parent, choice))
        return _PartCandidates(by_size(encoding), ranker, _UNSEARCHED_CANDIDATES, parent)

    contenders = staticmethod(choose_inside_parent)
