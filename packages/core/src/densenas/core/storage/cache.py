"""The cache folder, and the keys of what is cached."""

import hashlib
import os
from pathlib import Path

import platformdirs


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def cache_folder() -> Path:
    """The system's usual place, unless an earlier release has made one."""
    earlier = Path.home() / ".cache" / "densenas"
    usual = earlier if earlier.is_dir() else platformdirs.user_cache_path("densenas", False)
    return Path(os.environ.get("DENSENAS_CACHE") or usual)
