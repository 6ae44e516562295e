"""Classifiers from a few labels, with and without the unlabelled images.

The set's own labels stand in for the person who sorts. All rows are scored on its test images,
which are not among the unlabelled ones. A seed also changes the order of those, and so the picks.
"""

import argparse
import shutil
from itertools import product

import numpy as np
from bench_runs import watched_run
from harness import PHOTOS, RESULTS, ROOT, SHARED, WORK, Results, densenas, pick

from densenas.search import load_data

FOLDER, TILES = WORK / "few-labels", SHARED / "tiles"
SETS = {**PHOTOS, "tiles": TILES / "now.csv"}
PICKS, LABELS_A_CLASS, TESTED = {"flowers": 50, "tiles": 100}, 3, 25


def unlabelled(name, seed, folder):
    """Links to the training images, under names that say nothing. It gives each one's class."""
    data = load_data(SETS[name])
    images, classes = data.unsplit if name == "tiles" else data.train, {}
    folder.mkdir(parents=True, exist_ok=True)
    for number, at in enumerate(np.random.default_rng(seed).permutation(len(images))):
        source = images.store.root / images.store.title(images.indices[at])
        if not (link := folder / f"{number:05}{source.suffix}").exists():
            link.symlink_to(source)
        classes[link.name] = data.class_names[images.labels[at]]
    return classes


def sort(files, classes, folder):
    for file in files:
        (own := folder / classes[file.name.rpartition("-")[2]]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, own)


def labelled(name, photos, classes, out):
    """Picked, or else so many of each class at random. It gives the seconds of picking."""
    shutil.rmtree(out, ignore_errors=True)
    if name in PICKS:
        picked = out.with_name("picked")
        seconds = densenas("label", photos, "--pick", PICKS[name], "--out", picked)["seconds"]
        train, test = ([*(picked / split).iterdir()] for split in ("train", "test"))
    else:
        own = ([f for f in classes if classes[f] == each] for each in {*classes.values()})
        seconds, train = 0, [photos / file for files in own for file in files[:LABELS_A_CLASS]]
        test = [photos / file for file in classes if photos / file not in train][-TESTED:]
    sort(train, classes, out / "train")
    known = {each.name for each in (out / "train").iterdir()}
    sort([f for f in test if classes[f.name.rpartition("-")[2]] in known], classes, out / "test")
    return seconds


def row_of(name, flags, run):
    shutil.rmtree(run, ignore_errors=True)
    result = watched_run([*flags, "--target-ms", 1, "--out", run], ROOT)
    test = TILES / "fresh" if name == "tiles" else SETS[name]
    row = pick(densenas("search", "eval", run, "--data", test), "top1", "balanced_top1", "images")
    row["trained_images"] = sum(counts[0] for counts in result["train"]["counts"].values())
    return row | pick(result, "measured_ms", "budget", "input_size", "seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["spread", "alone", "all"]
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    parser.add_argument("--kinds", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", default=RESULTS / "few-labels.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for name, seed in product(arguments.sets, arguments.seeds):
        folder = FOLDER / f"{name}-{seed}"
        photos, own = folder / "photos", folder / "sorted"
        flags = {"spread": [own, "--unlabelled", photos], "alone": [own], "all": [SETS[name]]}
        due = [kind for kind in arguments.kinds if f"{name}-{seed} {kind}" not in results]
        if {*due} - {"all"}:
            picking_s = labelled(name, photos, unlabelled(name, seed, photos), own)
        for kind in due:
            row = row_of(name, ["--data", *flags[kind], "--seed", seed], folder / kind)
            row |= {"picking_s": picking_s} if kind == "spread" else {}
            results.record(f"{name}-{seed} {kind}", row)


if __name__ == "__main__":
    main()
