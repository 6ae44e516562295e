"""A real ssh server on the loopback address, with throwaway keys, and a bare device's Python."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Python 3.8 with NumPy and onnxruntime alone. `make device` creates it.
DEVICE_PYTHON = ROOT / ".venv/device/bin/python"
SSHD, SSH = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin"), shutil.which("ssh")


@contextmanager
def serving(folder, delay_s=0.0):
    """Gives the PATH with which `ssh board` reaches it. `slow` goes through `relay.py`."""
    folder = Path(folder).resolve()
    for name in ("bin", "home"):
        (folder / name).mkdir(parents=True)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\n"
        f"SetEnv HOME={folder}/home\n"
    )
    relay = shlex.join([sys.executable, str(ROOT / "tests/relay.py"), str(port), str(delay_s)])
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host slow\nProxyCommand {relay} {folder}/cut\nHost *\nHostName 127.0.0.1\nPort {port}\n"
        f"User {getpass.getuser()}\nIdentityFile {folder}/user\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known\n"
    )
    # ssh finds its configuration through the password file, and not through HOME.
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {SSH} -F {folder}/config "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config"]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield f"{folder}/bin{os.pathsep}{os.environ['PATH']}"
        finally:
            server.terminate()


def agents(folder):
    """The folders in /proc of the agents that run under that server."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            ours = (
                f"HOME={Path(folder).resolve()}/home".encode() in (process / "environ").read_bytes()
            )
            found += [process] * (ours and b"exec(sys.stdin" in (process / "cmdline").read_bytes())
        except OSError:
            continue
    return found
