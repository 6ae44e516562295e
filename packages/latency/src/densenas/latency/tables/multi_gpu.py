"""Sharing the timing of a table among identical cards, with one process for each."""

import atexit
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from densenas.core.cards import find_card
from densenas.core.errors import DensenasError
from densenas.core.ops.layers import Segment
from densenas.latency.backends.base import Backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.hosts import measuring_on
from densenas.latency.timer import Scale, Timer, Timing
from densenas.latency.timing.gpu.sensors import Reading

_CHUNK_GRAPHS = 16
# A chunk's timings, the card's readings meanwhile, and why the times may be off.
_Timed = tuple[dict[str, Timing], list[Reading], list[str]]


class _Worker(NamedTuple):
    """What a card's process makes its timer from."""

    settings: BackendSettings
    kind: type[Backend]
    address: tuple[str | None, str | None]
    references: tuple[Segment, ...]
    scale: Scale


def check_identical(backend: Backend, more_gpus: Sequence[int]) -> None:
    if not more_gpus:
        return
    if backend.card is None or len({backend.card.index, *more_gpus}) <= len(more_gpus):
        raise DensenasError("Name each card once, as in --gpu 0,1,2,3.")
    for card in (find_card(index, backend.machine.cards) for index in more_gpus):
        if card.name != backend.card.name:
            raise DensenasError(
                f"GPU {backend.card.index} is a {backend.card.name} and GPU {card.index} a "
                f"{card.name}. One table describes one model: give --gpu identical cards."
            )


def time_on_cards(
    timer: Timer,
    graphs: Sequence[Segment],
    more_gpus: Sequence[int],
    budget_s: float,
    save: Callable[[Scale, Mapping[str, Timing]], None],
) -> None:
    """Every card times the references too, which puts all on the scale of `timer`."""
    first, scale = timer.backend, timer.scale
    cards = [first.conditions.settings(index) for index in (first.settings.gpu or 0, *more_gpus)]
    chunks = [graphs[at : at + _CHUNK_GRAPHS] for at in range(0, len(graphs), _CHUNK_GRAPHS)]
    chunk_s = budget_s * len(cards) / max(len(chunks), len(cards))
    common = (type(first), first.host.address, tuple(timer.references), scale)
    timings: dict[str, Timing] = {}
    with ExitStack() as stack:
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn")
        idle = [(stack.enter_context(ProcessPoolExecutor(1, context)), card) for card in cards]
        busy: dict[Future[_Timed], tuple[ProcessPoolExecutor, BackendSettings]] = {}
        while chunks or busy:
            while chunks and idle:
                pool, card = idle.pop()
                work = chunks.pop(0), chunk_s
                busy[pool.submit(_time_chunk, _Worker(card, *common), *work)] = pool, card
            for future in wait(busy, return_when=FIRST_COMPLETED).done:
                idle.append(busy.pop(future))
                try:
                    found, readings, warnings = future.result()
                except BrokenProcessPool:
                    raise DensenasError(
                        f"The process for GPU {idle[-1][1].gpu} died. What was measured is kept: "
                        "run the same command again. In a script, put the call under "
                        '`if __name__ == "__main__":`.'
                    ) from None
                timings |= found
                first.monitor.samples += readings
                first.reported += [w for w in warnings if w not in first.warnings]
                save(scale, timings)


@cache
def _worker_timer(worker: _Worker) -> Timer:
    """Lives as long as its process, so that the references are loaded once."""
    atexit.register((stack := ExitStack()).close)
    stack.enter_context(measuring_on(*worker.address))
    backend = worker.kind(worker.settings)
    # pycuda aborts a process that ends with its context still pushed. These run last to first, so
    # device memory goes while the context is current.
    atexit.register(backend.runtime.close)
    atexit.register(_worker_timer.cache_clear)
    return Timer(backend, worker.references, worker.scale)


def _time_chunk(worker: _Worker, graphs: Sequence[Segment], budget_s: float) -> _Timed:
    timer = _worker_timer(worker)  # type: ignore[arg-type]
    monitor = timer.backend.monitor
    timer.time(list(map(timer.job, graphs)), budget_s)
    # Readings are judged together with the other cards', and not by the chunk.
    readings, monitor.samples = monitor.samples, []
    return timer.timings(graph.key for graph in graphs), readings, timer.backend.warnings
