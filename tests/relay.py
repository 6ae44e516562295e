"""A ProxyCommand to a port on the loopback address: relay.py PORT DELAY_S CUT_FILE.

It delays both directions. If that file exists, it holds the number of bytes from the server after
which the link is cut.
"""

import os
import queue
import socket
import sys
import threading
import time
from pathlib import Path

port, delay_s, cut = int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3])
server = socket.create_connection(("127.0.0.1", port))
server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def carry(read, write, left_bytes):
    due = queue.SimpleQueue()

    def deliver():
        while (item := due.get())[1]:
            time.sleep(max(0, item[0] - time.monotonic()))
            write(item[1])
        os._exit(0)

    threading.Thread(target=deliver).start()
    while (chunk := read(2**18)) and (left_bytes := left_bytes - len(chunk)) > 0:
        due.put((time.monotonic() + delay_s, chunk))
    due.put((0, b""))


out = os.fdopen(1, "wb")
threading.Thread(target=carry, args=(lambda n: os.read(0, n), server.sendall, 2**60)).start()
limit_bytes = int(cut.read_text()) if cut.exists() else 2**60
carry(server.recv, lambda chunk: (out.write(chunk), out.flush()), limit_bytes)
