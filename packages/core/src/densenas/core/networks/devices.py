"""What torch can do with this machine's GPUs."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from densenas.core.errors import log

PASCAL_TORCH = (
    "For a Pascal card such as the TITAN Xp, install torch 2.14 or earlier from PyTorch's cu126 "
    "index; for a Jetson, NVIDIA's build; for a newer card, the default build."
)


# Jetsons take only machine code of their own. From CUDA 13.2 on, the Orin takes its generation's.
_JETSONS, _ORIN = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}, (8, 7)


def has_kernels(capability: tuple[int, int], built_for: list[str], cuda: tuple[int, ...]) -> bool:
    """Machine code runs on later cards of its generation; PTX runs on any later card."""
    apart = _JETSONS - ({_ORIN} if cuda >= (13, 2) else set())
    for name in built_for:
        if match := re.match(r"(sm|compute)_(\d+)(\d)", name):
            target = int(match[2]), int(match[3])
            related = target[0] == capability[0] and not {target, capability} & apart
            if target == capability or (target < capability and (match[1] == "compute" or related)):
                return True
    return False


def torch_problem(index: int) -> str | None:
    """Why torch cannot run on that card, with the fix; None if it can."""
    if torch.version.cuda is None:
        return f"This torch ({torch.__version__}) is the CPU build. {PASCAL_TORCH}"
    cuda = tuple(map(int, torch.version.cuda.split(".")))
    # torch warns at length about the very things that are reported here.
    with warnings.catch_warnings(record=True) as said:
        if not torch.cuda.is_available() or index >= torch.cuda.device_count():
            return (
                f"This torch needs a driver for CUDA {torch.version.cuda}, and cannot open GPU "
                f"{index}. Update the driver, or install a torch for an older CUDA. {PASCAL_TORCH}"
            )
        if not has_kernels(
            torch.cuda.get_device_capability(index), torch.cuda.get_arch_list(), cuda
        ):
            name = torch.cuda.get_device_name(index)
            return f"This torch ({torch.__version__}) has no kernels for the {name}. {PASCAL_TORCH}"
    for warning in said:
        log.warning("torch says: %s", warning.message)
    return None


@contextmanager
def float32_math(*, tf32: bool, tune: bool = True) -> Iterator[None]:
    """Set whether float32 on a GPU may use TF32, and whether cuDNN times its algorithms."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark
    cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = tf32, tf32, tune
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32, cudnn.benchmark = before


def half_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """The more exact first. Only tensor cores gain from them, and Volta's know no BF16."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    return (torch.float16, torch.bfloat16)[: max(0, major - 6)]
