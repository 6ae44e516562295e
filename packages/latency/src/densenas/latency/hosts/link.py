"""One connection to an agent."""

import logging
import struct
import subprocess
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from io import BufferedReader
from typing import Any, NoReturn, TypeVar, cast

from pydantic import TypeAdapter

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.latency.hosts.ssh import agent_source
from densenas.latency.timing import wire

T = TypeVar("T")
_Answer = tuple[Any, tuple[str, bool] | None, list[tuple[int, str]]]
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_MOST_BANNER_BYTES, _QUOTED_BYTES, _CLOSING_S = 2**20, 600, 2.0
# A start that takes longer than the first is reported. The second leaves time to type a password.
_QUIET_START_S, _LONGEST_START_S = 4.0, 60.0
_NO_SUCH_COMMAND = 127
_GO_ON = "Nothing is lost: when it is back, run the same command again."


class LinkError(DensenasError):
    """The device cannot be reached, or no longer."""


def _in_background(work: Callable[[], None]) -> threading.Thread:
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


class Link:
    def __init__(self, command: Sequence[str], name: str) -> None:
        self.name, self.closed = name, threading.Event()
        # The numbers of runners that are no longer needed. They go with the next request.
        self.dropped: deque[int] = deque()
        self._lock, self._greeted = threading.Lock(), False
        # The end of what was printed on stderr, and on stdout before the agent began.
        self._errors: deque[int] = deque(maxlen=_QUOTED_BYTES)
        self._banner = b""
        try:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise DensenasError(
                f"Cannot start {command[0]}: {error.strerror}. Check that it is installed there."
            ) from None
        assert self._process.stdin and self._process.stdout
        self._out, self._in = self._process.stdin, self._process.stdout
        self._listening, self._sending, self._greeting = map(
            _in_background, (self._listen, self._send_agent, self._read_greeting)
        )
        try:
            self._await_greeting()
        except KeyboardInterrupt:
            self.close()
            raise
        _in_background(self._beat)

    def _listen(self) -> None:
        with cast(BufferedReader, self._process.stderr) as errors:
            while printed := errors.read1():
                self._errors.extend(printed)

    def _send_agent(self) -> None:
        with suppress(OSError, ValueError):
            self._write(agent_source())

    def _read_greeting(self) -> None:
        """A login script may print something first, and a prompt does not end its line."""
        for _ in range(_MOST_BANNER_BYTES):
            if not (byte := self._in.read(1)):
                return
            self._banner = self._banner[-_QUOTED_BYTES:] + byte
            if self._banner.endswith(b"\n" + wire.GREETING):
                self._banner, self._greeted = b"", True
                return

    @property
    def _printed(self) -> str:
        printed = self._banner + b" " + bytes(self._errors)
        return " ".join(printed.decode(errors="replace").split()).rstrip(".")

    def _await_greeting(self) -> None:
        """A server that waits for a login would otherwise leave the user looking at nothing."""
        end_s, shown = time.monotonic() + _LONGEST_START_S, None
        while time.monotonic() < end_s:
            self._greeting.join(_QUIET_START_S)
            if self._greeted:
                return
            if not self._greeting.is_alive():
                self._fail(f"Cannot start on {self.name}", "Check --host and --python. " + _GO_ON)
            if shown != (shown := self._printed):
                log.info("Waiting for %s.%s", self.name, f" It says: {shown}" * bool(shown))
        self._fail(
            f"{self.name} did not start Python within {_LONGEST_START_S:g} seconds",
            "It may be waiting for a login or an answer, which densenas cannot give. Check that "
            "`ssh HOST python3 -V` works without asking anything.",
        )

    def _write(self, content: bytes) -> None:
        with self._lock:
            self._out.write(content)
            self._out.flush()

    def _beat(self) -> None:
        with suppress(OSError, ValueError):
            while not self.closed.wait(wire.HEARTBEAT_S):
                self._write(bytes(4))

    def close(self) -> None:
        self.closed.set()
        # Its pipe may be full, and closing that would wait for ever.
        self._process.terminate()
        for pipe, user in ((self._out, self._sending), (self._in, self._greeting)):
            user.join(_CLOSING_S)
            # A script's child may still hold the other end, and a pipe that is in use cannot close.
            if not user.is_alive():
                with suppress(OSError):
                    pipe.close()
        self._process.wait()

    def _fail(self, what: str, fix: str) -> NoReturn:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_S)
        self.close()
        self._listening.join(_CLOSING_S)
        cause = self._printed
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
            text, unavailable = failure
            raise (UnavailableError if unavailable else DensenasError)(f"On {self.name}: {text}")
        return found
