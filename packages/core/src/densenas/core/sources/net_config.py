"""The DenseNAS authors' files: `net_config`, and the `weights.pt` beside it."""

import json
from pathlib import Path
from typing import Any

from densenas.core.errors import DensenasError
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.files import read_text

WEIGHT_SUFFIXES = (".pt", ".pth")
_TAIL, _SKIP, _BOTTLENECK = "conv1_1", "skip_connect", "bottle_neck"
_NORM_EPS = {"mbv2": 1e-3, "res": 1e-5}


def net_config_for(path: Path) -> Path | None:
    """The `net_config` that `path` is, holds, or is the weights of."""
    if path.suffix in WEIGHT_SUFFIXES and path.exists():
        return path.with_name("net_config")
    if path.is_dir():
        alone = (path / "net_config").is_file() and not (path / "arch.json").exists()
        return path / "net_config" if alone else None
    if path.suffix in (".json", ".safetensors") or not path.is_file():
        return None
    with path.open(encoding="utf-8-sig", errors="replace") as text:
        return path if text.read(4096).lstrip().startswith("[") else None


def read_net_config(path: Path) -> Architecture:
    """An ImageNet network. The rows are read as JSON: nothing in them is run."""
    text, _, kind = read_text(path).partition("net_type:")
    try:
        rows = [json.loads(row.replace("'", '"')) for row in text.split("|") if row.strip()]
        values = _values(rows, kind.strip())
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DensenasError(
            f"{path} is not a whole net_config ({error}). Each row is [[in, out], head op, "
            "[stacking ops], their count, stride], and ends in |."
        ) from None
    return Architecture.parse(
        {"input_size": 224, "channels": 3, "classes": 1000, **values}, str(path)
    )


def _values(rows: list[Any], kind: str) -> dict[str, Any]:
    tail = rows.pop() if rows[-1][1] == _TAIL else None
    kind = kind or ("mbv2" if tail or rows[0][1].startswith("mbconv") else "res")
    if kind not in _NORM_EPS or (kind == "mbv2") != bool(tail):
        raise ValueError(f"net_type is mbv2 with a last row of '{_TAIL}', or res without one")
    fixed = [{"op": "conv_k3", "width": rows[0][0][0], "stride": 2}]
    blocks, listed = [], rows[0][0][0]
    for number, ((source, width), head, stacking, count, stride) in enumerate(rows, 1):
        if source != listed or count != len(stacking):
            raise ValueError(f"row {number}'s input width or count does not fit")
        ops, listed = [head, *(op for op in stacking if op != _SKIP)], width
        real_width = 4 * width if head == _BOTTLENECK else width
        if number == 1 and tail and len(ops) == 1:
            fixed.append({"op": head, "width": real_width, "stride": stride})
        else:
            blocks.append({"width": real_width, "stride": stride, "ops": ops})
    if tail and tail[0][0] != listed:
        raise ValueError("the last row's input width does not fit")
    tail_width = tail[0][1] if tail else None
    return {"fixed": fixed, "blocks": blocks, "tail_width": tail_width, "norm_eps": _NORM_EPS[kind]}


def net_config_text(architecture: Architecture) -> str:
    """The format holds no input size, class count or norm epsilon."""
    stem, *fixed = architecture.fixed
    layers: list[tuple[int, int, tuple[str, ...]]] = [(f.width, f.stride, (f.op,)) for f in fixed]
    layers += [(block.width, block.stride, block.ops) for block in architecture.blocks]
    rows: list[list[object]] = []
    listed = stem.width
    for width, stride, ops in layers:
        narrow = ops[0] == _BOTTLENECK
        if (narrow and width % 4) or any((op == _BOTTLENECK) != narrow for op in ops):
            raise DensenasError(
                f"net_config cannot hold a block that mixes {_BOTTLENECK} with other ops, or whose "
                "width is no multiple of 4. Use arch.json."
            )
        source, listed = listed, width // 4 if narrow else width
        rows.append([[source, listed], ops[0], list(ops[1:]), len(ops) - 1, stride])
    if (stem.op, stem.stride) != ("conv_k3", 2):
        raise DensenasError("net_config's first layer is conv_k3 with stride 2. Use arch.json.")
    if architecture.tail_op != "tail" or any(layer.op == "maxpool" for layer in fixed):
        raise DensenasError("net_config has only one kind of stem and tail. Use arch.json.")
    if architecture.tail_width:
        rows.append([[listed, architecture.tail_width], _TAIL])
    kind = "mbv2" if architecture.tail_width else "res"
    return "|\n".join(map(repr, rows)) + f"\nnet_type: {kind}\n"
