"""Real processes that start in moments, as forks of a server that has imported torch."""

import multiprocessing
import os
import socket
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# torch's optimisers import its compiler when the first one is made, which takes seconds.
_CONTEXT.set_forkserver_preload(
    ["densenas.pipeline.stages", "densenas.cli.main", "torch._dynamo", "pytest"]
)


def _enter(function, arguments, environment, name):
    os.environ.clear()
    os.environ.update(environment)
    # This process would otherwise start its own children as it was started itself.
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().daemon = False
    for descriptor, suffix in ((1, "out"), (2, "err")):
        with Path(f"{name}.{suffix}").open("w") as file:
            os.dup2(file.fileno(), descriptor)
    function(*arguments)


def start(function, *arguments, name="child", **variables):
    """In the test's folder, where what it prints goes to `name`.out and `name`.err."""
    process = _CONTEXT.Process(
        target=_enter, args=(function, arguments, os.environ | variables, name), daemon=True
    )
    process.start()
    return process


def exit_code(process):
    process.join(300)
    process.kill()
    return process.exitcode


def on_two_ranks(function, *arguments):
    """Their exit codes. They get torchrun's variables, and are named rank0 and rank1."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", **address}
    ranks = [
        start(function, *arguments, name=f"rank{n}", RANK=n, LOCAL_RANK=n, **shared) for n in "01"
    ]
    return [exit_code(rank) for rank in ranks]
