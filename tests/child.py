"""What tests run in a process of its own, by `forks`."""

import os
import pkgutil
import signal
import sys
from itertools import count

import pytest
import sizes
import torch
from helpers import brightness_data, inside_a_parent, made_up_table, tiny_space

from densenas.cli.main import densenas
from densenas.core import DensenasError
from densenas.search import SearchSettings, TrainSettings, search, train
from densenas.search.supernet.trainer import SupernetTrainer
from densenas.train.trainer import Trainer


def die_at(call, owner, name):
    real, calls = getattr(owner, name), count(1)

    def dying(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, dying)


def dump_parameters(kind):
    real = kind.observe

    def observe(task):
        logits = [torch.from_numpy(task.arch_params.state)] if kind is SupernetTrainer else []
        torch.save(
            [*task.optimizer.parameters, *logits], f"{kind.__name__}-{os.environ['RANK']}.pt"
        )
        return real(task)

    kind.observe = observe


def command(*words):
    sizes.shrink(pytest.MonkeyPatch())
    densenas(list(map(str, words)))


def search_and_train(folder, mode=None):
    if mode == "die-in-write":
        die_at(25, os, "fsync")
    if mode == "lose-rank" and os.environ["RANK"] == "1":
        die_at(30, SupernetTrainer, "weight_step")
    if mode == "dump":
        dump_parameters(SupernetTrainer)
        dump_parameters(Trainer)
    data, table = brightness_data(), made_up_table(tiny_space())
    try:
        settings = SearchSettings(steps=60, batch_size=16, target=(0.3, 0.5))
        search(table, data, settings, folder, measure=False, checkpoint_seconds=0)
        train(folder, data, TrainSettings(steps=120, batch_size=16), checkpoint_seconds=0)
    except DensenasError as error:
        sys.exit(str(error))


def prune_and_train_until(call, owner, name):
    sizes.shrink(pytest.MonkeyPatch())
    die_at(call, pkgutil.resolve_name(owner), name)
    table, settings = inside_a_parent()
    search(table, "pets", settings, checkpoint_seconds=0)
    train("run", settings=TrainSettings(steps=6, batch_size=8), checkpoint_seconds=0)
