"""What the benchmarks share: running a command, and recording results as they come."""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "docs" / "results"
WORK = ROOT / "benchmark-runs"
SHARED = ROOT.parent / "shared" / "data"
PHOTOS = {"flowers": SHARED / "flowers", "grocery": SHARED / "grocery" / "labels.csv"}


def machine():
    from densenas.latency.timing.machine import cpu_name

    return {"cpu": cpu_name(), "cores": len(os.sched_getaffinity(0)), "torch": version("torch")}


def commit(checkout=ROOT):
    """That of the checkout, with `-dirty` if its source has changes."""
    name, changes = (
        subprocess.run(["git", *words], cwd=checkout, capture_output=True, text=True).stdout.strip()
        for words in (["describe", "--always"], ["status", "--porcelain", "packages"])
    )
    return name + "-dirty" * bool(changes) or None


def densenas(*arguments, cwd=None):
    """Run a command in a process of its own. Its JSON gains `seconds` and `peak_mb`."""
    command = [sys.executable, "-m", "densenas", *map(str, arguments), "--json"]
    began = time.perf_counter()
    with tempfile.TemporaryFile() as out:
        process = subprocess.Popen(command, stdout=out, cwd=cwd)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"Failed: {' '.join(command)}")
        out.seek(0)
        seconds = round(time.perf_counter() - began, 1)
        return {**json.load(out), "seconds": seconds, "peak_mb": usage.ru_maxrss >> 10}


def pick(values, *keys):
    return {key: values[key] for key in keys}


def side_by_side_ms(timers, rounds=150, calls=5):
    """The 10th percentile of short bursts, in alternating rounds. A timer times one call."""
    times_ms = {name: [] for name in timers}
    for _ in range(rounds):
        for name, time_ms in timers.items():
            times_ms[name].append(min(time_ms() for _ in range(calls)))
    return {name: round(sorted(each)[rounds // 10], 4) for name, each in times_ms.items()}


class Results(dict):
    """A JSON file of named rows, each with its commit and its machine.

    Rows that it has are not run again: delete it to start afresh.
    """

    def __init__(self, path):
        self.path = Path(path)
        super().__init__(self._stored())
        self.origin = {"commit": commit(), **machine()}

    def _stored(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def record(self, name, row):
        self.update(self._stored())  # Another core may be running other rows.
        self[name] = row = row | {key: row.get(key, value) for key, value in self.origin.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in self.items())
        self.path.write_text(f"{{\n{rows}\n}}\n")
        print(name, json.dumps(row), flush=True)
