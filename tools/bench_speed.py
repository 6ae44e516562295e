"""Images a second and peak memory on `mobile` at 224 px, each variant in a process of its own.

A search runs a whole miniature schedule: weights-only steps, architecture steps, derivation and
candidate selection. Set-up, logging and checkpoints do not grow with a schedule, and are left out.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import torch
from harness import RESULTS, WORK, Results

from densenas.core import load_architecture, load_space
from densenas.core.memory import keeping_freed_memory
from densenas.core.networks.devices import float32_math
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.run_folder import RunFolder
from densenas.data.batches.augmentation import CROP_FRACTION
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.images import Images
from densenas.latency import Table
from densenas.search import Data, SearchSettings, TrainSettings, shared_weights
from densenas.search.select.cost_model import CostModel
from densenas.search.select.problem import Problem, searched_data
from densenas.search.supernet import method
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run
from densenas.train.tasks import task_for
from densenas.train.trainer import Trainer

VARIANTS = ("paper, float32 NCHW", "default search", "training densenas-c")
CLASSES = 100


def plain_torch():
    """torch's own depthwise gradient."""

    def convolve(x, weight, bias, stride, groups):
        return torch.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, 1, groups)

    # `patch` refuses a name that does not exist, which plain assignment would create.
    patch.object(shared_weights, "convolve", convolve).start()


def set_up(variant, lut, batch_size, steps, ranks):
    """The variant's trainer, and its problem if it is a search."""
    space, winner = load_space("mobile"), load_architecture("densenas-c")
    rng, paper = np.random.default_rng(0), variant.startswith("paper")
    # The paper alternates whole epochs, so its miniature has three of them.
    count = 5 * batch_size * (steps // 3 if paper else steps) // 4
    store = ArrayStore(rng.integers(0, 256, (64, 224, 224, 3), np.uint8))
    images = Images(store, np.arange(count) % 64, np.arange(count) % 4)
    data = Data(images, images, tuple(map(str, range(CLASSES))))
    preprocessing = preprocessing_for(images, space.input_shape, CROP_FRACTION)
    common = {"batch_size": batch_size, "augment": "paper", "mirror": "left-right", "lr": 0.01}
    if variant.startswith("training"):
        recipe, task = TrainSettings(**common), task_for(data)
        loader = Loader(images, preprocessing, ranks, recipe.augmentation)
        return Trainer(task, task.with_head(winner, data.class_names), loader, recipe, steps), None
    table = Table.load(lut) if lut else None
    target = table.total_ms(winner) if table else winner.macs / 1e6
    settings = SearchSettings(target=target, **common)
    if paper:
        plain_torch()
        ranks = replace(ranks, memory_format=torch.contiguous_format)
        settings = SearchSettings.preset("paper", mixed_precision=False, **common)
    run = Run(RunFolder(WORK / "speed"), searched_data(data, settings, None), ranks)
    cost_model = CostModel(Encoding(space), table)
    problem = Problem(run, settings, cost_model, settings.target, preprocessing, None, False)
    return method.trainer_for(problem, steps), problem


def select(trainer, problem, steps):
    """As a search does, up to its choice of a winner."""
    distribution, target = trainer.arch_params.distribution(), problem.target[1]
    candidates = method._candidates(problem, steps, trainer.supernet, distribution)
    found, _ = candidates.within(problem.cost_model, target, target, ())
    return candidates.ranker.best(found)


def time_variant(variant, lut, batch_size, steps, device):
    ranks, idle_mb = (
        Distributed.join(device),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    )
    with (
        float32_math(tf32=not variant.startswith("paper"), tune=variant.startswith("training")),
        keeping_freed_memory(),
    ):
        trainer, problem = set_up(variant, lut, batch_size, steps, ranks)
        float(sum(islice(trainer.steps(0), 2)))  # Warm-up.
        began = time.perf_counter()
        float(sum(islice(trainer.steps(0), steps)))
        if variant == "default search":
            select(trainer, problem, steps)
        seconds = time.perf_counter() - began
    peak_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - idle_mb
    if ranks.device.type == "cuda":
        peak_mb = torch.cuda.max_memory_allocated() >> 20
    row = {"images_per_s": steps * batch_size / seconds, "peak_mb": peak_mb}
    return {**row, "batch_size": batch_size, "steps": steps, "device": str(ranks.device)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lut", help="a table of mobile; without one, MACs set the target")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, nargs=3, default=[9, 105, 40], help="of each variant")
    parser.add_argument("--device")
    parser.add_argument("--out", default=RESULTS / "speed.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for variant, steps in zip(VARIANTS, arguments.steps, strict=True):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            job = (variant, arguments.lut, arguments.batch_size, steps, arguments.device)
            results.record(variant, pool.submit(time_variant, *job).result())
    paper, default, training = (results[variant] for variant in VARIANTS)
    ratios = {
        "speed_over_paper": default["images_per_s"] / paper["images_per_s"],
        "memory_over_paper": default["peak_mb"] / paper["peak_mb"],
        "image_cost_over_training": training["images_per_s"] / default["images_per_s"],
    }
    results.record("ratios", ratios)


if __name__ == "__main__":
    main()
