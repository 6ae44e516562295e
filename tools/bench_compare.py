"""Does searching pay? Found networks against baselines on full Fashion-MNIST, at two budgets.

Every network is trained with one recipe and the same seeds. Jobs run side by side, on one thread
each; tables and latencies are measured alone. Run again, it continues where it stopped.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from statistics import fmean, quantiles, variance

import torch
from harness import RESULTS, WORK, Results
from matplotlib.figure import Figure

from densenas.core import Architecture, load_space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.storage.files import short_hash
from densenas.core.storage.run_folder import RunFolder
from densenas.latency import Table, build_table, measure
from densenas.latency.measuring.devices import table_backend, timer_for
from densenas.search import SearchSettings, TrainSettings, fit_space, load_data, search, train
from densenas.search.select.cost_model import CostModel
from densenas.search.select.viterbi import WINDOW
from densenas.search.supernet.arch_params import scaled_lr
from densenas.search.supernet.baselines import (
    choose_contenders,
    mobilenet_for,
    random_networks,
    stride_patterns,
)

FOLDER = WORK / "compare"
DATA = "fashion-mnist"
# Shares of the latency of the space's average network.
BUDGETS = {"tight": 0.5, "middling": 1.0}
SEARCH_SEEDS, RANDOMS = (0, 1, 2), 8
LAMBDAS = (0.005, 0.02, 0.05, 0.2)
MOBILENET_WIDTHS = (0.5, 0.75)
COLOURS = {"found": "#1f63b5", "random": "#8a929c", "paper": "#17703a", "MobileNetV2": "#d9600f"}


def run_search(name, settings):
    torch.set_num_threads(1)
    began, table = time.perf_counter(), Table.load(FOLDER / "lut.json")
    found = search(table, DATA, settings, FOLDER / name, measure=False, margin_percent=0)
    seconds = round(time.perf_counter() - began)
    return name, {
        "seconds": seconds,
        "supernet_top1": found.supernet_top1,
        "predicted_ms": found.predicted_ms,
    }


def run_training(name, network, settings):
    torch.set_num_threads(1)
    out = FOLDER / "trained" / short_hash(network.model_dump_json() + settings.model_dump_json())
    return name, train(network, DATA, settings, out).top1


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.results = arguments, Results(arguments.out)
        space = fit_space(load_space("small"), load_data(DATA))
        self.table = build_table(space, FOLDER / "lut.json")
        self.cost_model = CostModel(Encoding(space), self.table)
        average_ms = Distribution(self.cost_model.encoding).mean(self.cost_model.near(None))
        self.targets = {name: float(f"{share * average_ms:.2g}") for name, share in BUDGETS.items()}
        self.results.record("targets_ms", self.targets)

    def side_by_side(self, function, jobs):
        with ProcessPoolExecutor(self.arguments.workers, get_context("spawn")) as pool:
            todo = [pool.submit(function, *job) for job in jobs if job[0] not in self.results]
            for future in as_completed(todo):
                self.results.record(*future.result())

    def search_all(self):
        epochs = self.arguments.search_epochs
        jobs = [
            (f"search {budget} {seed}", SearchSettings(target=ms, epochs=epochs, seed=seed))
            for seed in SEARCH_SEEDS
            for budget, ms in self.targets.items()
        ]
        self.side_by_side(run_search, jobs)
        # The published procedure, with shared weights, for as long as our slower search. Only 80%
        # of a time limit goes on the schedule.
        seconds = max(
            fmean(self.results[f"search {b} {s}"]["seconds"] for s in SEARCH_SEEDS) for b in BUDGETS
        )
        recipe = dict(SearchSettings()) | {"max_minutes": 1.25 * seconds / 60}
        method = {
            "paths": "all",
            "arch_every": 4,
            "arch_lr": scaled_lr(25),
            "arch_weight_decay": 1e-3,
        }
        jobs = [
            (f"search paper {w}", SearchSettings(**recipe | method | {"cost_weight": w}))
            for w in LAMBDAS
        ]
        self.side_by_side(run_search, jobs)

    def line_up(self):
        """Each contender's name and network, stored on first use."""
        encoding, costs, networks = self.cost_model.encoding, self.cost_model.near(None), {}
        if "networks" not in self.results:
            for budget, ms in self.targets.items():
                for seed in SEARCH_SEEDS:
                    networks[f"found {budget} {seed}"] = Architecture.load(
                        FOLDER / f"search {budget} {seed}/arch.json"
                    )
                drawn = random_networks(encoding, costs, (WINDOW * ms, ms), RANDOMS, 0)
                networks |= {f"random {budget} {n}": network for n, network in enumerate(drawn)}
                with table_backend(self.table) as backend:
                    timer, found = timer_for(backend, self.table), networks[f"found {budget} 0"]
                    run = RunFolder(FOLDER / f"search {budget} 0")
                    for one in choose_contenders(run, found, self.cost_model, 0, 0, timer)[1:]:
                        networks[f"MobileNetV2 {budget} {one.name.partition(' ')[2]}"] = (
                            one.architecture
                        )
            for weight in LAMBDAS:
                networks[f"paper λ={weight}"] = Architecture.load(
                    FOLDER / f"search paper {weight}/arch.json"
                )
            strides = stride_patterns(encoding.space.input_size)[-1]
            for width in MOBILENET_WIDTHS:
                networks[f"MobileNetV2 slower {width}"] = mobilenet_for(
                    encoding.space, strides, width
                )
            for name, network in networks.items():
                network.save(FOLDER / "networks" / f"{name}.json")
            rows = {
                name: {
                    "measured_ms": measure(network, self.table, max_seconds=5).measured_ms,
                    "blocks": str(network),
                }
                for name, network in networks.items()
            }
            self.results.record("networks", rows)
        return {
            name: Architecture.load(FOLDER / "networks" / f"{name}.json")
            for name in self.results["networks"]
        }

    def train_all(self, networks):
        for seed in range(self.arguments.seeds):
            recipe = TrainSettings(epochs=self.arguments.epochs, seed=seed)
            # A network that appears twice is trained once.
            firsts = {network: name for name, network in reversed(networks.items())}
            for names in (firsts.values(), networks):
                self.side_by_side(
                    run_training, [(f"top1 {n} #{seed}", networks[n], recipe) for n in names]
                )

    def summarise(self):
        seeds, rows = range(self.arguments.seeds), self.results["networks"]
        top1 = {name: fmean(self.results[f"top1 {name} #{s}"] for s in seeds) for name in rows}
        for budget in BUDGETS:
            found, randoms = (
                [v for n, v in top1.items() if n.startswith(f"{k} {budget}")]
                for k in ("found", "random")
            )
            error = (variance(found) / len(found) + variance(randoms) / len(randoms)) ** 0.5
            summary = {"found": fmean(found), "random": fmean(randoms), "standard_error": error}
            summary["random_upper_quartile"] = quantiles(randoms, method="inclusive")[2]
            self.results.record(f"summary {budget}", summary)
        axes = Figure(figsize=(7, 4.2), layout="constrained").subplots()
        for kind, colour in COLOURS.items():
            names = [name for name in rows if name.startswith(kind)]
            label = {"paper": "published procedure"}.get(kind, kind)
            points = [rows[n]["measured_ms"] for n in names], [top1[n] for n in names]
            axes.scatter(
                *points, color=colour, label=label, alpha=0.85, zorder=2 + (kind == "found")
            )
        axes.set(xscale="log", xlabel="Measured latency (ms)", ylabel="Test top-1 (%)")
        axes.set_xticks([0.02, 0.05, 0.1, 0.2, 0.5], ["0.02", "0.05", "0.1", "0.2", "0.5"])
        axes.minorticks_off()
        axes.legend(frameon=False)
        axes.figure.savefig(self.results.path.with_suffix(".png"), dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search-epochs", type=int, help="by default, the search's own")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=1, help="trainings of each network")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", default=RESULTS / "compare.json")
    benchmark = Benchmark(parser.parse_args())
    benchmark.search_all()
    benchmark.train_all(benchmark.line_up())
    benchmark.summarise()


if __name__ == "__main__":
    main()
