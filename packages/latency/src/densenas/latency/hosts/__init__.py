"""Where graphs are timed: in this process, or by an agent in another Python or device."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

from densenas.latency.hosts.base import Host, ThisHost
from densenas.latency.hosts.remote import RemoteHost

# Not a setting, because settings are stored, and nothing that is stored may make us connect.
_NAMED: ContextVar[Host | None] = ContextVar("host", default=None)


def current_host() -> Host:
    return _NAMED.get() or ThisHost()


@contextmanager
def working_on(host: Host) -> Iterator[None]:
    token = _NAMED.set(host)
    try:
        yield
    finally:
        _NAMED.reset(token)


@contextmanager
def measuring_on(host: str | None = None, python: str | None = None) -> Iterator[None]:
    """Inside this block, everything is timed and every engine is built on that device.

    `host` is what `ssh` takes, such as `pi@line3` or a name from your ssh configuration. `python`
    is the interpreter there, or without a `host` another one on this machine. With neither, nothing
    changes. It connects when the device is first needed. Raises `DensenasError` if `host` is no
    host name.
    """
    if host is None and python is None:
        yield
        return
    with closing(RemoteHost(host, python)) as remote, working_on(remote):
        yield
