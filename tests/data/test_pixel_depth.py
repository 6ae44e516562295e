"""HEIC, and images of more than 8 bits."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from helpers import ROOT, cli, invoke, refused, tiny_space, write_folders
from PIL import Image

from densenas.data.files import image_files as decoding
from densenas.data.readers import listing
from densenas.data.released_splits import split_as
from densenas.search import load_data


def save_deep_colour(values, path):
    """Pillow cannot write a PNG of 16-bit colour."""
    if path.suffix == ".tif":
        planes = np.moveaxis(values, -1, 0)
        tifffile.imwrite(
            path, planes, photometric="rgb", planarconfig="separate", compression="lzw"
        )
        return

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def twins(low, high, dtype, suffix, colour=False):
    """The same pictures in 8 bits under `clean`, and from `low` to `high` under `deep`."""
    for path in list(write_folders(Path("clean")).glob("*/*")):
        pixels = np.array(Image.open(path).convert("RGB" if colour else "L"))
        pixels[0, 0], pixels[0, 1] = 0, 255
        Image.fromarray(pixels).save(path)
        values = low + pixels / 255 * (high - low)
        values = (values if dtype == np.float32 else values.round()).astype(dtype)
        (out := Path("deep", *path.parts[1:]).with_suffix(suffix)).parent.mkdir(
            parents=True, exist_ok=True
        )
        save_deep_colour(values, out) if colour else Image.fromarray(values).save(out)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix", "colour"),
    [
        (0, 4095, np.uint16, ".png", False),
        (0, 1023, np.uint16, ".tif", False),
        (0, 4095, np.uint16, ".png", True),
        (0, 4095, np.uint16, ".tif", True),
        (29000, 31000, np.uint16, ".png", False),
        (-1024, 3000, np.int32, ".tif", False),
        (0, 1, np.float32, ".tif", False),
        (0, 255, np.float32, ".tiff", False),
        (-3, 5, np.float32, ".tif", False),
    ],
)
def test_deep_images_train_and_predict_as_their_8_bit_twins(low, high, dtype, suffix, colour):
    twins(low, high, dtype, suffix, colour)
    assert "more than 8 bits are scaled" in invoke("data", "check", "deep").stdout
    tiny_space().architecture([]).save("net.json")
    answers = []
    for name, end in (("clean", ".png"), ("deep", suffix)):
        cli("search", "train", "net.json", "--data", name, "--steps", 3, "--out", f"{name}-run")
        answers += cli("search", "predict", f"{name}-run", f"{name}/cat/00{end}")["predictions"]
    assert answers[0]["probabilities"] == answers[1]["probabilities"]
    stored = {
        p.key: p.value for p in onnx.load(cli("export", "onnx", "deep-run")["path"]).metadata_props
    }
    assert json.loads(stored["preprocessing"])["pixel_range"] == [low, high]


def test_a_given_range_wins_and_an_old_run_keeps_all_16_bits():
    twins(0, 4095, np.uint16, ".png")
    checked = cli("data", "check", "deep", "--pixel-range", "-5:2000")
    assert checked["pixel_range"] == [-5, 2000] and "clipped" in checked["warnings"][0]
    data = load_data("deep")
    assert split_as(data, [data.record().replace(pixel_range=None)]).pixel_range is None


def test_heic_is_read_or_named(monkeypatch):
    write_folders(Path("d"))
    shutil.copy(ROOT / "tests/stored/red.heic", "d/cat/IMG_1.HEIC")
    assert decoding.decode(Path("d/cat/IMG_1.HEIC"), "it").getpixel((5, 5)) == pytest.approx(
        (200, 30, 30), abs=4
    )
    assert len(load_data("d").unsplit) == 25
    for module in (decoding, listing):
        monkeypatch.setattr(module, "reads_heic", lambda: False)
    assert "1 HEIC images are left out" in invoke("data", "check", "d").stderr
    Path("d/fox").mkdir()
    Path("d/cat/IMG_1.HEIC").rename("d/fox/IMG_1.HEIC")
    assert "images of 'fox' are HEIC" in refused("data", "check", "d")
