"""Messages between a workstation and its agent: JSON, with bytes and arrays after it.

Nothing in a message is run, so a device can answer with no more than data.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from typing import IO, Any

GREETING = b"densenas agent 1\n"
HEARTBEAT_S = 10.0
_MOST_BYTES = 2**31 - 1
_LENGTH = struct.Struct("<I")


def packed(message: object) -> bytes:
    blobs: list[bytes] = []

    def stand_in(value: Any) -> dict[str, object]:
        if dataclasses.is_dataclass(value):
            return vars(value)
        if isinstance(value, bytes):
            blobs.append(value)
            return {"$bytes": len(value)}
        blobs.append(value.tobytes())
        return {"$bytes": value.nbytes, "dtype": value.dtype.str, "shape": value.shape}

    text = json.dumps(message, default=stand_in).encode()
    body = zlib.compress(b"".join([_LENGTH.pack(len(text)), text, *blobs]), 1)
    return _LENGTH.pack(len(body)) + body


def read_packet(stream: IO[bytes]) -> bytes:
    """Raises `EOFError` when the connection has ended."""

    def exactly(count: int) -> bytes:
        if len(content := stream.read(count)) < count:
            raise EOFError
        return content

    return exactly(min(_LENGTH.unpack(exactly(_LENGTH.size))[0], _MOST_BYTES))


def unpacked(packet: bytes) -> Any:
    body = zlib.decompressobj().decompress(packet, _MOST_BYTES)
    at = end = _LENGTH.size + _LENGTH.unpack_from(body)[0]

    def restored(item: dict[str, Any]) -> object:
        nonlocal at
        if "$bytes" not in item:
            return item
        content, at = body[at : at + item["$bytes"]], at + item["$bytes"]
        if "dtype" not in item:
            return content
        import numpy as np  # The agent must start without it, to say that it is missing.

        return np.frombuffer(content, item["dtype"]).reshape(item["shape"]).copy()

    return json.loads(body[_LENGTH.size : end], object_hook=restored)
