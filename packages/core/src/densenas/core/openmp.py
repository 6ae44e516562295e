"""Keeps torch's idle threads from spinning for long. It must be imported before torch.

By default they spin for milliseconds between parallel regions. Beside one busy process, the thread
that has work then waits for a core that a spinning one holds, and steps take many times longer.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
