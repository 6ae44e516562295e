"""DenseNAS behind the interface of a method."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from densenas.core.errors import log
from densenas.core.networks.tensor_files import tensor_bytes
from densenas.core.spaces.dense import Space
from densenas.core.spaces.distribution import Distribution
from densenas.core.storage.writing import write_atomic
from densenas.data.sets.validation import usual_fraction
from densenas.latency.tables.work import reference_networks
from densenas.search.method import Method
from densenas.search.outline import Brief, Length, Outline, Scout
from densenas.search.records import SupernetHeader
from densenas.search.select.candidates import Candidates
from densenas.search.select.halving import halving_work
from densenas.search.select.problem import Problem
from densenas.search.supernet.baselines import choose_contenders
from densenas.search.supernet.blocks import Supernet
from densenas.search.supernet.diagnosis import diagnose
from densenas.search.supernet.input_size import size_for_budget
from densenas.search.supernet.ranking import PooledRanker
from densenas.search.supernet.scouts import box_scouts
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.train.engine.lengths import count_steps, wanted_steps
from densenas.train.tasks.results import Scores

# A step of the search, with its share of the ranking, takes about as long as so many of training.
_STEP_COSTS = {"sampled": 1.6, "all": 10.0}
# Ranking may look at this many images for each one that the search trained on.
_RANKING_SHARE, _MOST_RANKING_IMAGES = 0.25, 200_000
# A finalist's first round has this share of the supernet's steps.
_FINALISTS_SHARE = 0.1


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
    ranker = PooledRanker(
        problem,
        supernet,
        lambda batch_size, _: images / batch_size,
        finalists=problem.settings.finalists or problem.run.task.FINALISTS,
        first_steps=math.ceil(_FINALISTS_SHARE * steps),
    )
    return Candidates(found, ranker, problem.settings.candidates)


def _with_all_connections(problem: Problem, supernet: Supernet, found: Distribution) -> Scores:
    """And with each layer's likeliest op."""
    run, ops = problem.run, dict(enumerate(found.log_w.argmax(1)[:, None].tolist()))
    p = torch.tensor(found.p, dtype=torch.float32, device=run.ranks.device)
    forward = partial(supernet, edges=range(len(p)), ops=ops, p=p)
    return run.task.evaluate(forward, problem.loaders_alone[1], run.data.class_names)


class DenseNAS(Method[Space]):
    PRESET = "supernet"
    STAGE = "Searching"

    def outlines(self, brief: Brief) -> Iterator[Outline]:
        run, target, space = brief.run, brief.searching.target, self.space
        if target and not (brief.has_table or brief.input_size):
            space = size_for_budget(space, target[1], brief)
        networks = reference_networks(space)
        typical = networks[len(networks) // 2]
        if target and brief.has_table:
            typical = min(networks, key=lambda n: abs(math.log(brief.latency_ms(n) / target[1])))
        searching = brief.searching.resolved(preset=self.PRESET, of_task=run.task.RECIPES)
        effort = {"effort": searching.effort}
        training = brief.training.resolved(earlier=effort, of_task=run.task.RECIPES)
        image_s, count = brief.training_s(typical), len(run.data.train)
        searched_on = (1 - searching.validation_fraction) * count
        finals = _FINALISTS_SHARE * halving_work(searching.finalists or run.task.FINALISTS)
        yield Outline(
            space,
            Length.of(searching, searched_on, (_STEP_COSTS[searching.paths] + finals) * image_s),
            Length.of(training, (1 - usual_fraction(count)) * count, image_s),
        )

    def scouts(self, brief: Brief) -> list[Scout]:
        return box_scouts(self.space, brief)

    def steps(self, problem: Problem, usual: bool) -> int:
        settings, loader = problem.settings, problem.loaders[0]
        if usual:
            return wanted_steps(settings, loader)
        return count_steps(settings, loader, partial(trainer_for, problem))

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

    contenders = staticmethod(choose_contenders)
