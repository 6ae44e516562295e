"""One connection to an agent."""

import logging
import struct
import subprocess
import tempfile
import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn, TypeVar

from pydantic import TypeAdapter

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.latency.hosts.starting import agent_source
from densenas.latency.timing import wire

T = TypeVar("T")
_Answer = tuple[Any, tuple[str, bool] | None, list[tuple[int, str]]]
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_MOST_BANNER_LINES, _QUOTED_BYTES, _CLOSING_S = 1000, 600, 2.0
_NO_SUCH_COMMAND = 127
_GO_ON = "Nothing is lost: when it is back, run the same command again."


class LinkError(DensenasError):
    """The device cannot be reached, or no longer."""


class Link:
    def __init__(self, command: Sequence[str], name: str) -> None:
        self.name, self.closed = name, threading.Event()
        # The numbers of runners that are no longer needed. They go with the next request.
        self.dropped: deque[int] = deque()
        self._lock, self._said = threading.Lock(), tempfile.TemporaryFile()  # noqa: SIM115
        try:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._said)
        except OSError as error:
            self._said.close()
            raise DensenasError(
                f"Cannot start {command[0]}: {error.strerror}. Check that it is installed there."
            ) from None
        assert self._process.stdin and self._process.stdout
        self._out, self._in = self._process.stdin, self._process.stdout
        with suppress(OSError):
            self._write(agent_source())
        # A login script may print something first.
        if wire.GREETING not in (self._in.readline(4096) for _ in range(_MOST_BANNER_LINES)):
            self._fail(f"Cannot start on {name}", "Check --host and --python. " + _GO_ON)
        threading.Thread(target=self._beat, daemon=True).start()

    def _write(self, content: bytes) -> None:
        with self._lock:
            self._out.write(content)
            self._out.flush()

    def _beat(self) -> None:
        with suppress(OSError, ValueError):
            while not self.closed.wait(wire.HEARTBEAT_S):
                self._write(bytes(4))

    def _end(self) -> None:
        self.closed.set()
        # Its pipe may be full, and closing that would wait for ever.
        self._process.terminate()
        for pipe in (self._out, self._in):
            with suppress(OSError):
                pipe.close()
        self._process.wait()

    def close(self) -> None:
        self._end()
        self._said.close()

    def _fail(self, what: str, fix: str) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_S)
        self._end()
        with self._said as said:
            said.seek(max(0, said.seek(0, 2) - _QUOTED_BYTES))
            cause = " ".join(said.read().decode(errors="replace").split()).rstrip(".")
        if self._process.returncode == _NO_SUCH_COMMAND:
            fix = "Name its interpreter with --python. Put a path that begins with ~ in quotes."
        raise LinkError(f"{what}{': ' * bool(cause)}{cause}. {fix}") from None

    def _lost(self) -> NoReturn:
        self._fail(f"The connection to {self.name} was lost, or its memory ran out", _GO_ON)

    def tell(self, request: str, *arguments: object, answer: bool = False) -> None:
        """Does not wait, so that one graph is loaded while the next is made."""
        if self.closed.is_set():
            raise LinkError(f"The connection to {self.name} was lost. {_GO_ON}")
        dropped = []
        with suppress(IndexError):
            while True:
                dropped.append(self.dropped.popleft())
        try:
            self._write(wire.packed([request, arguments, dropped, answer]))
        except OSError:
            self._lost()
        except KeyboardInterrupt:
            self.close()
            raise

    def ask(self, kind: type[T] | Any, request: str, *arguments: object) -> T:
        """The answer is checked against `kind`."""
        self.tell(request, *arguments, answer=True)
        try:
            answer = wire.unpacked(wire.read_packet(self._in))
            result, failure, notices = _adapter(_Answer).validate_python(answer)
            found: T = result if failure else _adapter(kind).validate_python(result)
        except (EOFError, OSError):
            self._lost()
        except (ValueError, TypeError, KeyError, RecursionError, struct.error, zlib.error):
            self._fail(f"The answer from {self.name} makes no sense", "Check --python.")
        except KeyboardInterrupt:  # The answer would be taken for that of the next request.
            self.close()
            raise
        for level, text in notices:
            log.log(min(level, logging.WARNING), "On %s: %s", self.name, text)
        if failure:
            raise (UnavailableError if failure[1] else DensenasError)(
                f"On {self.name}: {failure[0]}"
            )
        return found
