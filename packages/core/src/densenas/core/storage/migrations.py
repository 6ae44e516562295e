"""What the files of earlier releases implied, written out as today's fields.

The rules that their runs split images by are in `densenas.data.released_splits`.
"""

from typing import Any

Fields = dict[str, Any]
_SEARCH_PLAN, _TRAIN_PLAN = "densenas-search-settings", "densenas-train-settings"
_RESULTS = "densenas-train-result", "densenas-detector-result"
# Up to 0.4, these counted the scored images with a copy or a near duplicate in training.
_LEAKS = "seen_images", "similar_images", "copied_images"
# The schedule for pretrained weights in release 0.2.
_PRETRAINED_LENGTHS = {_SEARCH_PLAN: (280, 2, 15), _TRAIN_PLAN: (600, 4, 30)}


def migrated(name: str, values: Fields) -> Fields:
    """`name` is the file's format. Whatever is malformed is left for validation to report."""
    if name == "densenas-supernet":  # Release 0.4 also ranked subnets for smaller budgets.
        return {key: value for key, value in values.items() if key != "ladder"}
    if name in _RESULTS:
        leaked = [values[key] for key in _LEAKS if isinstance(values.get(key), int)]
        kept = {key: value for key, value in values.items() if key not in _LEAKS}
        return {"leaked_images": max(leaked, default=0)} | kept
    parts = (values.get(key) for key in ("settings", "data"))
    if name not in _PRETRAINED_LENGTHS or not all(isinstance(part, dict) for part in parts):
        return values
    settings, space = dict(values["settings"]), values.get("space")
    is_pruning = isinstance(space, dict) and "input_sizes" in space
    if settings.get("mirror") is None:  # Before 0.3, `augment` implied these.
        augment = settings.get("augment")
        settings["mirror"] = "none" if augment == "none" else "left-right"
        settings["crop_fraction"] = 224 / 256 if augment in ("photo", "paper") else 0
        if (is_pruning or values.get("parent")) and settings.get("optimizer") == "adamw":
            settings["usual_length"] = _PRETRAINED_LENGTHS[name]
    if is_pruning and settings.get("arch_every") == 3:
        # Up to 0.3, pruning trained a supernet, at a rate of its own.
        settings["arch_every"] = 5
        settings["lr"] = 3e-4 if settings.get("lr") == 1e-4 else settings.get("lr")
    if name == _TRAIN_PLAN and not values["data"].get("content_fingerprint"):
        values = values | {"keeps_images_back": False}  # Release 0.1 did not calibrate.
    return values | {"settings": settings}
