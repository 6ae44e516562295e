"""One table built here, over ssh, and over ssh with 20 ms added each way. Run nothing else.

The server is on the loopback address, and its Python is that of `make device`.
"""

import argparse
import os
import re
import sys
import tempfile
import threading
from contextlib import suppress

from harness import RESULTS, ROOT, WORK, Results, densenas, pick

sys.path.append(str(ROOT / "tests"))
import sshd

SPACE = ["--space", "pretrained", "--input-size", 160, "--classes", 10]
HOSTS = {"local": None, "ssh": "board", "ssh, 20 ms each way": "slow"}


def watch_memory(folder, peaks_mb, done):
    while not done.wait(2):
        for process in sshd.agents(folder):
            with suppress(OSError, TypeError):
                peak_kb = re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]
                peaks_mb.append(int(peak_kb) >> 10)


def one_table(host, seed, folder):
    table, peaks_mb, done = WORK / "hosts" / f"{host}.json", [], threading.Event()
    flags = ["--host", host, "--python", sshd.DEVICE_PYTHON] * bool(host)
    threading.Thread(target=watch_memory, args=(folder, peaks_mb, done), daemon=True).start()
    built = densenas("latency", "build-lut", *SPACE, *flags, "--out", table, "--force")
    scored = densenas("latency", "validate", "--lut", table, "--seed", seed, *flags)
    done.set()
    return {
        **pick(scored, "mape_percent", "worst_percent", "repeatability_percent"),
        "stated_percent": built["error"]["mean_percent"],
        "build_seconds": built["seconds"],
        "agent_peak_mb": max(peaks_mb, default=None),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", default=RESULTS / "hosts.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    with tempfile.TemporaryDirectory() as folder, sshd.serving(folder, delay_s=0.02) as path:
        os.environ["PATH"] = path
        for repeat in range(1, arguments.repeats + 1):
            for name, host in HOSTS.items():
                if f"{name} #{repeat}" not in results:
                    results.record(f"{name} #{repeat}", one_table(host, repeat, folder))


if __name__ == "__main__":
    main()
