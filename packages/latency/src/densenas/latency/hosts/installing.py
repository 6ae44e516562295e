"""How to install what a device lacks."""

import shlex
from collections.abc import Sequence

from densenas.latency.timing.machine import Machine

_PACKAGES = {"cv2": "opencv-python-headless", "ai_edge_litert": "ai-edge-litert", "PIL": "pillow"}


def install_advice(modules: Sequence[str], machine: Machine, for_gpu: bool) -> str:
    jetson, steps = "jetson" in machine.board.lower(), []
    names = _PACKAGES | ({"onnxruntime": "onnxruntime-gpu"} if for_gpu else {})
    packages = [names.get(module, module) for module in modules]
    if jetson and "tensorrt" in packages:
        packages.remove("tensorrt")
        steps.append("Run `sudo apt install python3-libnvinfer` there.")
    if jetson and "onnxruntime-gpu" in packages:
        packages.remove("onnxruntime-gpu")
        steps.append(
            "Install NVIDIA's onnxruntime-gpu for your JetPack, or use --backend tensorrt."
        )
    if machine.architecture.startswith("armv") and "onnxruntime" in packages:
        return "ONNX Runtime has no package for 32-bit ARM. Install the board's 64-bit system."
    python, listed = shlex.quote(machine.python), " ".join(packages)
    if packages and machine.needs_venv:
        steps.append(
            f"Run `{python} -m venv --system-site-packages ~/timing && ~/timing/bin/pip install "
            f"{listed}` there, and add --python '~/timing/bin/python' here."
        )
    elif packages:
        steps.append(f"Run `{python} -m pip install {listed}` there.")
    return " ".join(steps)
