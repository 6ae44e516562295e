"""The command that starts an agent, and the code that is sent to it."""

import os
import re
import shlex
from functools import cache
from importlib.resources import files
from pathlib import Path

from densenas.core.errors import DensenasError

# It takes the working folder off the path, and then runs the first line that it is sent.
_FIRST_WORDS = (
    "import sys;sys.path=[p for p in sys.path if p];"
    "sys.version_info>=(3,8) or sys.exit('Python 3.8 or later is needed. Name one with --python');"
    "exec(sys.stdin.buffer.readline())"
)
_SSH_OPTIONS = (
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no", "RemoteCommand=none"),
    *("ConnectTimeout=20", "ServerAliveInterval=15"),
    # A connection that the user has open is shared. Ours is not, since closing it would end theirs.
    "ControlMaster=no",
)
_IPV6 = r"(?P<address>[0-9a-fA-F.]*(?::[0-9a-fA-F.]*){2,}(?:%[\w.-]+)?)"
_USER = r"(?P<user>\w[\w.@+-]*@)?"


def agent_command(host: str | None, python: str | None) -> list[str]:
    words = ["-B", "-c", _FIRST_WORDS]
    if python == "":
        raise DensenasError("--python is empty. Give the path of an interpreter, or leave it out.")
    if host is None:
        return [os.path.expanduser(str(python)), *words]  # noqa: PTH111 (it would drop a "./")
    python = python or "python3"
    home = "~/" if python.startswith("~/") else ""
    there = home + shlex.join([python.removeprefix(home), *words])
    return ["ssh", "-T", *(f"-o{option}" for option in _SSH_OPTIONS), *_destination(host), there]


def _destination(host: str) -> list[str]:
    """ssh takes an IPv6 address only without brackets, and a port only as an option or in a URI."""
    bracketed = rf"(?:ssh://)?{_USER}\[{_IPV6}\](?::(?P<port>\d+))?"
    if found := re.fullmatch(bracketed, host) or re.fullmatch(_USER + _IPV6, host):
        port = found.groupdict().get("port")
        return [*(["-p", port] if port else []), "--", (found["user"] or "") + found["address"]]
    # ssh would take a dash for an option, and hands the name to the shell of a ProxyCommand.
    if not re.fullmatch(r"\w[\w.@:/%+-]*", host):
        raise DensenasError(
            f"'{host}' is no host name. Give --host NAME, USER@NAME or USER@NAME:PORT. Before a "
            "port, an IPv6 address goes in brackets. Other options belong in your ssh "
            "configuration."
        )
    return ["--", f"ssh://{host}" if re.fullmatch(r"[^:]+:\d+", host) else host]


@cache
def agent_source() -> bytes:
    """One line of Python that holds all of the agent's modules."""
    core, latency = (Path(str(files(f"densenas.{name}"))) for name in ("core", "latency"))
    ours = [*latency.glob("timing/**/*.py"), *latency.glob("backends/*/*.py")]
    shared = [core / f"{name}.py" for name in ("cards", "errors", "resize", "storage/writing")]
    found = {core: shared, latency: ours}
    sources = {
        ".".join(parts): path.read_text("utf-8")
        for root, paths in found.items()
        for path in paths
        for parts in [path.relative_to(root.parents[1]).with_suffix("").parts]
        if not {"__init__", "torch", "torch_stream"} & set(parts)
    }
    boot = sources.pop("densenas.latency.timing.boot")
    return f"exec({boot!a});boot({sources!a})\n".encode()
