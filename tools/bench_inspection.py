"""Whether the accuracy that `densenas run` reports holds on other parts, and on other frames.

Every run has the defaults. Tables are built with nothing else running, and then each core runs one
search. `--released` names another checkout, whose runs on the photo sets are the baseline.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness import RESULTS, SHARED, WORK, Results, densenas, pick

FOLDER, TILES = WORK / "inspection", SHARED / "tiles"
TARGET_MS = 2
KEYS = "top1", "balanced_top1", "top1_interval", "images"
