"""Check every TensorRT, pycuda and NVML name that the source uses against the real packages.

It needs Linux x86-64, Python 3.11, gcc and binutils, but no card: TensorRT's bindings are imported
over dummy libraries. That proves names, and nothing about behaviour.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import ROOT

SOURCE = ROOT / "packages/latency/src/densenas/latency"
BINDINGS = (
    "tensorrt-bindings==8.6.1",
    "tensorrt-cu13-bindings==10.16.1.*",
    "tensorrt-cu13-bindings==11.4.0.*",
)
# What the source's variables hold.
TENSORRT = {
    "trt": "trt",
    "flags": "trt.NetworkDefinitionCreationFlag",
    "builder": "trt.Builder",
    "config": "trt.IBuilderConfig",
    "network": "trt.INetworkDefinition",
    "parser": "trt.OnnxParser",
    "profile": "trt.IOptimizationProfile",
    "tensor": "trt.ITensor",
    "timings": "trt.ITimingCache",
    "runtime": "trt.Runtime",
    "engine": "trt.ICudaEngine",
    "context": "trt.IExecutionContext",
    "_context": "trt.IExecutionContext",
}
# Names that the source uses on some versions only, by the major versions that use them.
CONDITIONAL = {
    "EXPLICIT_BATCH": ["8"],
    "FP16": ["8"],
    "INT8": ["8"],
    "STRONGLY_TYPED": ["10", "11"],
}
PROBE = """
import sys, tensorrt_bindings as trt
from operator import attrgetter
for name in sys.argv[1:]:
    try:
        attrgetter(name.removeprefix("trt."))(trt)
    except AttributeError:
        print(name)
"""


def used(file, variables, inside=None):
    """Attribute chains that start at one of `variables`."""
    tree = ast.parse((SOURCE / file).read_text())
    tree = next((n for n in tree.body if getattr(n, "name", 0) == inside), tree)
    chains = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    pattern = rf"(?:\w+\.)*?({'|'.join(variables)})((?:\.\w+)+)"
    return sorted({match.groups() for chain in chains if (match := re.fullmatch(pattern, chain))})


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(requirement, folder):
    output(
        sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement
    )


def missing_tensorrt(requirement, folder):
    install(requirement, folder)
    [module] = folder.glob("tensorrt_bindings/tensorrt*.so")
    undefined = re.findall(r" U (\w+)$", output("nm", "-D", module), re.M)
    code = "".join(f"void *{name}() {{ return 0; }}" for name in undefined if "Py" not in name)
    for library in re.findall(r"NEEDED\s+(lib(?:nv|cu)\S+)", output("objdump", "-p", module)):
        output("gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / library, input=code)
    major = requirement.partition("==")[2].partition(".")[0]
    files = [f"backends/tensorrt/{name}.py" for name in ("engines", "messages", "runtime")]
    names = {TENSORRT[start] + rest for file in files for start, rest in used(file, TENSORRT)}
    names = [n for n in names if major in CONDITIONAL.get(n.rpartition(".")[2], [major])]
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}
    return names, output(sys.executable, "-c", PROBE, *names, env=environment).split()


def missing_pycuda(folder):
    output(
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "-d",
        folder,
        "pycuda",
    )
    [archive] = folder.glob("pycuda*.tar.gz")
    with tarfile.open(archive) as files:
        member = next(m for m in files if m.name.endswith("src/wrapper/wrap_cudadrv.cpp"))
        wrapper = files.extractfile(member).read().decode()
    variables = ("driver", "_driver", "device", "_context", "_stream", "_start", "_end")
    users = ("PycudaStream", "_primary_context")
    names = {rest[1:] for by in users for _, rest in used("timing/gpu/streams.py", variables, by)}
    exposed = set(re.findall(r'(?:"|DEF_SIMPLE_\w+\()(\w+)', wrapper))
    return names, sorted(names - exposed)


def missing_nvml(folder):
    install("nvidia-ml-py", folder)
    sys.path.append(str(folder))
    names = [rest[1:] for _, rest in used("timing/gpu/sensors.py", ["nvml"])]
    return names, [name for name in names if not hasattr(__import__("pynvml"), name)]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    checks = {name: lambda folder, name=name: missing_tensorrt(name, folder) for name in BINDINGS}
    checks |= {"nvidia-ml-py": missing_nvml, "pycuda": missing_pycuda}
    failed = False
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as folder:
            names, missing = check(Path(folder))
        print(f"{name}: {len(names)} names checked, missing: {missing or 'none'}")
        failed = failed or bool(missing) or not names
    sys.exit(failed)


if __name__ == "__main__":
    main()
