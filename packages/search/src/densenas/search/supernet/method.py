"""DenseNAS behind the interface of a method."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from densenas.core.errors import log
from densenas.core.networks.tensor_files import tensor_bytes
from densenas.core.spaces.dense import Space
from densenas.core.spaces.distribution import Distribution
from densenas.core.storage.writing import write_atomic
from densenas.core.time_limits import DENSE_SEARCH_SHARE
from densenas.latency.tables.work import reference_networks
from densenas.search.forecast import (
    CLOSING,
    TRAINING,
    Forecast,
    Latency,
    Recipes,
    closing_s,
    images_seen,
    step_s_per_image,
)
from densenas.search.method import Method, Sizing
from densenas.search.records import SupernetHeader
from densenas.search.select.candidates import Candidates
from densenas.search.select.problem import Problem
from densenas.search.select.ranking import SizeRanker, by_size
from densenas.search.supernet.baselines import choose_contenders
from densenas.search.supernet.blocks import Supernet
from densenas.search.supernet.diagnosis import diagnose
from densenas.search.supernet.input_size import size_for_budget
from densenas.search.supernet.ranking import PooledRanker
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.train.engine.loop import count_steps
from densenas.train.run import Run
from densenas.train.tasks.results import Scores

_FEWEST_STEPS, _UNSEARCHED_CANDIDATES = 200, 10
# A step of the search, with its share of the ranking, takes about as long as so many of training.
_STEP_COSTS = {"sampled": 1.6, "all": 10.0}
# Ranking may look at this many images for each one that the search trained on.
_RANKING_SHARE, _MOST_RANKING_IMAGES = 0.25, 200_000


def trainer_for(problem: Problem, steps: int) -> SupernetTrainer:
    target = problem.target
    costs = problem.cost_model.near(target and math.sqrt(target[0] * target[1]))
    return SupernetTrainer(
        problem.run.task, problem.encoding, costs, problem.loaders, problem.settings, target, steps
    )


def _candidates(
    problem: Problem, steps: int, supernet: Supernet, found: Distribution
) -> Candidates:
    images = min(_RANKING_SHARE * steps * problem.settings.batch_size, _MOST_RANKING_IMAGES)
    ranker = PooledRanker(problem, supernet, lambda batch_size, _: images / batch_size)
    return Candidates(found, ranker, problem.settings.candidates)


def _with_all_connections(problem: Problem, supernet: Supernet, found: Distribution) -> Scores:
    """And with each layer's likeliest op."""
    run, ops = problem.run, dict(enumerate(found.log_w.argmax(1)[:, None].tolist()))
    p = torch.tensor(found.p, dtype=torch.float32, device=run.ranks.device)
    forward = partial(supernet, edges=range(len(p)), ops=ops, p=p)
    return run.task.evaluate(forward, problem.loaders_alone[1], run.data.class_names)


class DenseNAS(Method[Space]):
    PRESET = "default"
    TIME_SHARE = DENSE_SEARCH_SHARE

    def space_for_budget(self, run: Run, sizing: Sizing) -> Space:
        space = self.space
        if sizing.input_size is not None:
            return space
        lighter = [space.preset_like(name) for name in sizing.others if name != space.name]
        own_size = {(i.height, i.width) for i in run.data.train.probe()} == {space.input_size}
        keep = own_size or not space.is_preset
        return size_for_budget(
            space,
            sizing.target_ms[1],
            sizing.backend,
            next(iter(lighter), None),
            keep,
            run.data.train.least_side_px,
        )

    def forecast(self, run: Run, recipes: Recipes, latency_ms: Latency | None) -> Forecast:
        searching, count = recipes.searching.resolved(of_task=run.task.RECIPES), len(run.data.train)
        networks, target = reference_networks(self.space), searching.target
        typical = networks[len(networks) // 2]
        if latency_ms and target:
            typical = min(networks, key=lambda each: abs(math.log(latency_ms(each) / target[1])))
        step_s = step_s_per_image(typical, run.ranks)
        searched = images_seen(searching, (1 - searching.validation_fraction) * count)
        training = recipes.training.resolved(
            earlier={"effort": searching.effort}, of_task=run.task.RECIPES
        )
        stages_s = {
            "Searching": _STEP_COSTS[searching.paths] * step_s * searched,
            TRAINING: step_s * images_seen(training, count),
            CLOSING: closing_s(run, step_s),
        }
        fewest_share = min(1, _FEWEST_STEPS * searching.batch_size / searched)
        return Forecast(stages_s, ("Searching", TRAINING), fewest_share)

    def steps(self, problem: Problem, in_time: bool) -> int:
        end_s = problem.run.deadline_s if in_time else None
        return count_steps(
            problem.settings, problem.loaders[0], partial(trainer_for, problem), end_s
        )

    def fewest_steps(self, problem: Problem) -> float:
        return min(_FEWEST_STEPS, self.steps(problem, in_time=False))

    def search(self, problem: Problem, steps: int) -> Candidates | None:
        run, trainer = problem.run, trainer_for(problem, steps)
        log.info("Searching on %s for %d steps.", run.ranks.device, steps)
        history = run.follow(trainer, "search", run.folder.search_checkpoint)
        if not run.ranks.leads:
            return None
        supernet, logits = trainer.supernet, trainer.arch_params
        header = SupernetHeader(
            alpha=logits.alpha.tolist(),
            beta=logits.beta.tolist(),
            target=problem.target,
            preprocessing=problem.preprocessing,
        )
        write_atomic(run.folder.supernet, tensor_bytes(header, supernet.state_dict()))
        found, is_dense = logits.distribution(), problem.settings.paths == "all"
        return replace(
            _candidates(problem, steps, supernet, found),
            scores=_with_all_connections(problem, supernet, found) if is_dense else None,
            history=history,
            warnings=tuple(diagnose(trainer, problem.cost_model)),
        )

    def reopen(
        self, problem: Problem, steps: int, header: SupernetHeader, weights: dict[str, Tensor]
    ) -> Candidates:
        (supernet := Supernet(problem.encoding, problem.settings)).load_state_dict(weights)
        found = header.distribution(problem.cost_model.encoding)
        return _candidates(problem, steps, problem.run.ranks.place(supernet), found)

    def unsearched(self, problem: Problem) -> Candidates:
        encoding = problem.cost_model.encoding
        return Candidates(by_size(encoding), SizeRanker(encoding), _UNSEARCHED_CANDIDATES)

    contenders = staticmethod(choose_contenders)
