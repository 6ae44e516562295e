"""Small spaces, tables and data for the tests."""

import contextlib
import gzip
import html
import itertools
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import seeded
import torch
from click.testing import CliRunner
from PIL import Image

from densenas.cli.main import densenas
from densenas.core import Space, load_space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.images import Images
from densenas.latency import Table
from densenas.latency.conditions import Conditions
from densenas.latency.tables.table import Entry
from densenas.search import Data, SearchSettings

ROOT = Path(__file__).resolve().parent.parent
AUTHORS = ROOT.parent / "shared" / "data"
needs_authors = pytest.mark.skipif(not AUTHORS.exists(), reason="the authors' files are absent")
ALL_OPS = (
    *("mbconv_k3_t1", "mbconv_k5_t3", "mbconv_k3_t2_se", "fused_k3_t2"),
    *("basic_block", "bottle_neck", "conv_k3", "residual_k3"),
    *("ir_k5_e20_hse4_hswish", "ds_k3_se3_silu", "uib_a3_k5_e12_relu", "uib_a5_k0_e12_relu"),
    *("fused_k3_e10_silu", "basic_block_e6", "bottle_neck_e6", "conv_k1_hswish"),
)
TINY_TOML = """
input_size = 12
channels = 1
classes = 10
max_jump = 2
tail_width = 16
ops = ["mbconv_k3_t1", "mbconv_k5_t2"]
fixed = [{ op = "conv_k3", width = 8, stride = 2 }]
blocks = [
    { width = 8, reduction = 2, stacking = 1 },
    { width = 12, reduction = 4, stacking = 2 },
    { width = 16, reduction = 4, stacking = 1 },
]
"""


def tiny_space(**changes):
    import tomllib

    return Space.parse({"name": "tiny", **tomllib.loads(TINY_TOML), **changes}, "tiny")


def made_up_table(space, price=lambda part: 0.01 + part.macs / 1e5):
    """A table for a device that is not here."""
    conditions = Conditions(
        device="made up",
        on_gpu=False,
        backend="torch",
        versions={},
        batch_size=1,
        precision="fp32",
        threads=1,
        options={},
    )
    entries = {p.key: Entry(ms=price(p), spread_ms=0, samples=1) for p in space.segments()}
    return Table(space=space, conditions=conditions, created="2026", entries=entries)


def all_choices(encoding):
    """Every path with every combination of ops, by brute force."""

    def paths(block):
        if block == encoding.tail:
            yield ()
        for edge, (source, target) in enumerate(encoding.edges):
            if source == block:
                yield from ((edge, *rest) for rest in paths(target))

    for edges in paths(0):
        layers = [layer for edge in edges for layer in encoding.layers_of[edge]]
        for ops in itertools.product(
            *(np.flatnonzero(encoding.allowed[i]).tolist() for i in layers)
        ):
            yield Choice(edges, tuple(zip(layers, ops, strict=True)))


def random_distribution(encoding, rng, spread=1.5):
    alpha, beta = (
        rng.normal(0, spread, encoding.allowed.shape),
        rng.normal(0, spread, len(encoding.edges)),
    )
    return Distribution(encoding, alpha, beta)


def probability(distribution, choice):
    return distribution.p[list(choice.edges)].prod() * np.prod(
        [distribution.w[i] for i in choice.ops]
    )


def array_data(pixels, labels):
    names = [str(label) for label in range(max(labels) + 1)]
    return Data.of(Images.of(ArrayStore(pixels[..., None]), labels), None, names)


def brightness_data(count=300, classes=3, seed=0, shares=None):
    """Noise whose brightness is its class."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, count, p=shares)
    pixels = rng.integers(0, 90, (count, 12, 12)) + 160 // (classes - 1) * labels[:, None, None]
    return array_data(pixels.astype(np.uint8), labels)


def write_folders(root, classes=("cat", "dog"), each=12, size=(14, 12), seed=0):
    rng = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = rng.integers(0, 100, (*size, 3)) + 150 * label // (len(classes) - 1)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number:02}.png")
    return root


def write_parts(root, parts=30, shots=3, seed=0, classes=("good", "bad")):
    """Each part has a texture of its own, and is shot at several exposures. Its class is a tint."""
    rng = np.random.default_rng(seed)
    for part in range(parts):
        label = part % len(classes)
        (folder := Path(root, classes[label])).mkdir(parents=True, exist_ok=True)
        texture = np.kron(rng.uniform(40, 120, (12, 16, 1)), np.ones((6, 6, 3)))
        texture[..., label] += 30
        for shot in range(shots):
            pixels = (texture * (1 + 0.3 * shot)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"part{seed}{part:03}_{shot}.png")
    return Path(root)


def invoke(*arguments):
    return CliRunner().invoke(densenas, list(map(str, arguments)), catch_exceptions=False)


def cli(*arguments):
    """The command's JSON."""
    result = invoke(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refused(*arguments):
    """The command's error message."""
    result = invoke(*arguments)
    assert result.exit_code != 0
    assert result.stderr.count("Error:") == 1
    return result.stderr


TIMM = json.loads(gzip.decompress((ROOT / "tests/stored/timm.json.gz").read_bytes()))


def checkpoint(name="mobilenetv2_100", change=lambda config, tensors: None):
    """A folder as timm writes it, with seeded weights."""
    config = json.loads(json.dumps(TIMM[name]["config"]))
    tensors = {key: seeded.tensor(key, shape) for key, shape in TIMM[name]["shapes"].items()}
    change(config, tensors)
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, Path(name, "model.safetensors"))
    return name


def small_parent(name="mobilenetv3_large_100"):
    """That family's checkpoint with an eighth of its channels, which trains in moments."""

    def narrow(config, tensors):
        for key, values in tensors.items():
            wide = [
                max(4, n // 8) if axis < 2 and n > 3 else n for axis, n in enumerate(values.shape)
            ]
            tensors[key] = seeded.tensor(key, wide)

    return checkpoint(name, narrow)


def inside_a_parent():
    """A table, which is also table.json, and the settings of a short pruning."""
    space = load_space(small_parent()).at_sizes([32]).adapt(classes=2)
    (table := made_up_table(space)).save("table.json")
    target = 0.7 * table.total_ms(space.parent())
    return table, SearchSettings(target=target, steps=6, batch_size=8, candidates=3, augment="none")


def commands_in_report():
    page = Path(cli("report")["path"]).read_text()
    return html.unescape(re.search(r"<pre>(.*?)</pre>", page, re.S)[1]).splitlines()


def assert_the_reports_commands_repeat(*inputs):
    """In a fresh folder that has only the `inputs`, they give the same model."""
    commands = commands_in_report()
    for name in inputs:
        Path("again", name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if Path(name).is_dir() else shutil.copy)(name, Path("again", name))
    with contextlib.chdir("again"):
        for command in commands:
            cli(*shlex.split(command.removeprefix("densenas ")))
    models = (Path(folder, "run/model.safetensors").read_bytes() for folder in (".", "again"))
    assert len(set(models)) == 1


def build_example(folder, name="classify"):
    """The C++ example, or None if it cannot be built here."""
    libraries = ROOT / ".venv/cpp"
    if not (libraries.exists() and shutil.which("cmake") and Path("/usr/include/opencv4").exists()):
        return None
    how = [f"-DCMAKE_PREFIX_PATH={libraries}", "-DCMAKE_BUILD_TYPE=None"]
    how.append("-DCMAKE_CXX_FLAGS=-Wall -Werror")
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build", *how], check=True)
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    return folder / "build" / name


def small_feature_model():
    """A folder of DINOv2's name with a tiny random network, whose features follow the colours."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_ratio": 1}
    config = transformers.Dinov2Config(image_size=196, patch_size=49, **sizes)
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained("facebook/dinov2-small")
