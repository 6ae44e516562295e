"""How to install what a machine lacks. Every message takes its advice from here."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from densenas.core.cards import Card
from densenas.latency.timing.machine import Machine

# These lines are those of docs/gpus.md, and a test holds them to it.
TENSORRT_8_RECIPE = (
    "python3.11 -m venv ~/trt86",
    "NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP=1 ~/trt86/bin/pip install "
    "--extra-index-url https://pypi.nvidia.com tensorrt==8.6.1.post1 nvidia-cudnn-cu12==8.9.7.29 "
    "pycuda nvidia-ml-py numpy onnxruntime opencv-python-headless patchelf",
    "~/trt86/bin/patchelf --clear-execstack "
    "~/trt86/lib/python3.11/site-packages/tensorrt_libs/libnvinfer_builder_resource.so*",
)
TENSORRT_8_SETTING = 'python = "~/trt86/bin/python"'
_PACKAGES = {"cv2": "opencv-python-headless", "ai_edge_litert": "ai-edge-litert", "PIL": "pillow"}
# CUDA 13 and the current TensorRT begin with Turing.
_TURING = (7, 5)
_NOT_FOR_32_BIT_ARM = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def install_advice(modules: Sequence[str], machine: Machine, card: Card | None) -> str:
    """Whole sentences on how to get these modules, for timing on that card or else on the CPU."""
    is_old_card = bool(card and card.capability < _TURING and not machine.has_jetpack)
    if card and is_old_card and "tensorrt" in modules:
        return _tensorrt_8_advice(card)
    is_32_bit_arm = machine.architecture.startswith("armv")
    if is_32_bit_arm and (lacking := _NOT_FOR_32_BIT_ARM.keys() & modules):
        return (
            f"{_NOT_FOR_32_BIT_ARM[min(lacking)]} has no package for 32-bit ARM. Install the "
            "board's 64-bit system, or use --backend litert."
        )
    packages = {module: [_PACKAGES.get(module, module)] for module in modules}
    if "ai_edge_litert" in modules and (is_32_bit_arm or machine.python_version < (3, 9)):
        if machine.python_version > (3, 11):
            return (
                "On 32-bit ARM, LiteRT has no package for this Python. Install the board's 64-bit "
                "system, or name a Python from 3.8 to 3.11 with --python."
            )
        packages["ai_edge_litert"] = ["tflite-runtime", "numpy<2"]  # It was built for NumPy 1.
    if card and "onnxruntime" in modules:
        packages["onnxruntime"] = ["onnxruntime-gpu==1.26.0" if is_old_card else "onnxruntime-gpu"]
    steps = _jetpack_steps(packages, card) if machine.has_jetpack else []
    if packages:
        steps.append(_pip_advice([name for names in packages.values() for name in names], machine))
    return " ".join(steps)


def _jetpack_steps(packages: dict[str, list[str]], card: Card | None) -> list[str]:
    """What does not come from pip is taken out of the `packages`."""
    steps = []
    if packages.pop("tensorrt", None):
        steps.append("Run `sudo apt install python3-libnvinfer`.")
    if card and packages.pop("onnxruntime", None):
        steps.append(
            "Install NVIDIA's onnxruntime-gpu for your JetPack, or use --backend tensorrt."
        )
    if "pycuda" in packages:
        # pip builds pycuda against NumPy 1.24 or later, and JetPack's OpenCV needs NumPy 1.
        packages["pycuda"].append("numpy>=1.24,<2")
    return steps


def _pip_advice(packages: list[str], machine: Machine) -> str:
    python, compiles = shlex.quote(machine.python), "pycuda" in packages
    # pycuda finds the CUDA toolkit through nvcc, which no installer puts on the path.
    path = "PATH=/usr/local/cuda/bin:$PATH " * (compiles and machine.system == "Linux")
    install = f"install {shlex.join(packages)}"
    needs = " pycuda compiles against the CUDA toolkit." * compiles
    if not machine.needs_venv:
        return f"Run `{path}{python} -m pip {install}`.{needs}"
    return (
        f"Run `{python} -m venv --system-site-packages ~/timing && {path}~/timing/bin/pip "
        f"{install}`, and give densenas --python '~/timing/bin/python'.{needs}"
    )


def _tensorrt_8_advice(card: Card) -> str:
    commands = "".join(f"\n    {line}" for line in TENSORRT_8_RECIPE)
    return (
        f"The {card.name} needs TensorRT 8.6, in an environment of its own. With the CUDA 12 "
        f"toolkit's nvcc on your PATH, run:{commands}\n"
        f"Then put the line `{TENSORRT_8_SETTING}` at the top of densenas.toml, in the folder "
        "where you run densenas."
    )
