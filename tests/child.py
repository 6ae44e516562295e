"""A search and a training in a process of its own: `child.py MODE FOLDER`."""

import os
import signal
import sys
from itertools import count

import torch
from helpers import brightness_data, made_up_table, tiny_space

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


if __name__ == "__main__":
    mode, folder = sys.argv[1:]
    if mode == "die-in-write":
        die_at(25, os, "fsync")
    if mode == "lose-rank":
        # The survivor must notice by itself, as on another machine: torchrun may stop it first.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.environ["RANK"] == "1":
            die_at(30, SupernetTrainer, "weight_step")
    if mode == "ranks":
        dump_parameters(SupernetTrainer)
        dump_parameters(Trainer)
    data, table = brightness_data(), made_up_table(tiny_space())
    try:
        settings = SearchSettings(steps=60, batch_size=16, target=(0.3, 0.5))
        search(table, data, settings, folder, measure=False, checkpoint_seconds=0)
        train(folder, data, TrainSettings(steps=120, batch_size=16), checkpoint_seconds=0)
    except DensenasError as error:
        sys.exit(str(error))
