"""The program on a measured device. It serves one connection, and ends with it."""

from __future__ import annotations

import importlib
import logging
import os
import queue
import sys
import threading
import time
from typing import IO, Any

from densenas.core.errors import DensenasError, UnavailableError, log
from densenas.latency.timing import wire
from densenas.latency.timing.machine import Machine, is_installed, this_machine

# A pulled cable does not close a connection, so silence must end the agent too.
_SILENCE_S = 12 * wire.HEARTBEAT_S


class Agent(logging.Handler):
    """Its public methods are the requests. The workstation numbers the runtimes and runners."""

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, Any] = {}
        self.notices: list[tuple[int, str]] = []
        self.heard_s = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.notices.append((record.levelno, record.getMessage()))

    def machine(self) -> Machine:
        return this_machine()

    def installed(self, modules: list[str]) -> list[bool]:
        return [*map(is_installed, modules)]

    def open(self, number: int, name: str, settings: dict[str, Any]) -> None:
        from densenas.latency.timing.runtime import RuntimeSettings  # It needs NumPy.

        module, kind = name.split(":")
        opened = getattr(importlib.import_module(module), kind)(RuntimeSettings(**settings))
        self.held[number] = opened

    def call(self, number: int, method: str, arguments: list[Any], keep_as: int | None) -> Any:
        result = getattr(self.held[number], method)(*map(self._resolved, arguments))
        if keep_as is None:
            return result
        self.held[keep_as] = result
        return None

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._resolved, value)]
        return self.held[value["$held"]] if isinstance(value, dict) and "$held" in value else value

    def _listen(self, source: IO[bytes], packets: queue.Queue[bytes]) -> None:
        try:
            while True:
                packet, self.heard_s = wire.read_packet(source), time.monotonic()
                if packet:
                    packets.put(packet)
        finally:
            os._exit(0)  # At once, even in the middle of a long build.

    def serve(self, source: IO[bytes], sink: IO[bytes]) -> None:
        """A request that wants no answer leaves its failure to the next one that does."""
        # Few, so that graphs wait on the workstation and not in the device's memory.
        packets: queue.Queue[bytes] = queue.Queue(4)
        threading.Thread(target=self._listen, args=(source, packets), daemon=True).start()
        failure = None
        while time.monotonic() - self.heard_s < _SILENCE_S:
            try:
                name, arguments, dropped, answer = wire.unpacked(packets.get(timeout=_SILENCE_S))
            except queue.Empty:
                continue
            for number in dropped:
                self.held.pop(number, None)
            result = None
            try:
                result = None if failure else getattr(self, name)(*arguments)
            except Exception as error:  # Whatever it is, the user must hear of it.
                text = str(error) if isinstance(error, DensenasError) else repr(error)
                failure = text, isinstance(error, UnavailableError)
            del arguments
            if answer:
                sink.write(wire.packed([result, failure, self.notices]))
                sink.flush()
                failure, self.notices = None, []
            self.heard_s = time.monotonic()


def main() -> None:
    # What a library prints must not get among the answers.
    sink = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    log.addHandler(agent := Agent())
    log.setLevel(logging.INFO)
    sink.write(b"\n" + wire.GREETING)
    sink.flush()
    try:
        agent.serve(sys.stdin.buffer, sink)
    finally:
        os._exit(0)
