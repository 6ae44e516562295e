"""One picture in every kind of file that we accept, and the 8-bit pixels that each one shows."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

# How an upright picture is stored under each EXIF orientation, from the standard's table.
STORED = {
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
_y, _x = np.mgrid[:30, :44]
COLOUR = np.uint8(np.dstack([5 * _x, 250 - 8 * _y, 20 + _x * _y / 6]))
GREY = np.uint8(3 * _x + 4 * _y)
ALPHA = np.uint8(np.clip(12 * _x - 60, 0, 255))


def on_white(pixels, alpha=ALPHA):
    return 255 - (255.0 - np.atleast_3d(pixels)) * alpha[..., None] / 255


def exif(turn, order="<"):
    head = b"II*\0" if order == "<" else b"MM\0*"
    return head + struct.pack(f"{order}IHHHIHHI", 8, 1, 0x0112, 3, 1, turn, 0, 0)


def deep_png(values, **chunks):
    """Pillow writes 16 bits only in plain grey."""
    values = np.atleast_3d(values).astype(">u2")
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    head = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, kind, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    parts = (k.encode() + v for k, v in {"IHDR": head, **chunks, "IDAT": rows, "IEND": b""}.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part))
        for part in parts
    )


def tiff(values, turn=1, **how):
    how.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(file := io.BytesIO(), values, extratags=[(0x0112, 3, 1, turn)], **how)
    return file.getvalue()


def _eight_bits():
    """Name, image, what it shows, and how it is saved."""
    rgb, grey, rgba = map(Image.fromarray, (COLOUR, GREY, np.dstack([COLOUR, ALPHA])))
    palette, exact = rgb.quantize(200), {"lossless": True, "quality": 98, "subsampling": 0}
    shown, hole = np.array(palette.convert("RGB")), 255 * (np.array(palette) > 0)
    for end in ("png", "jpg", "bmp", "gif", "tif", "webp", "avif", "pgm"):
        yield f"grey.{end}", grey, GREY, {"quality": 98} if end == "avif" else {}
    for end in ("png", "jpg", "bmp", "tif", "webp", "ppm"):
        yield f"colour.{end}", rgb, COLOUR, {}
    yield "colour.avif", rgb, COLOUR, {"quality": 98, "exif": exif(1)}
    yield "progressive.jpg", rgb, COLOUR, {"progressive": True}
    yield "pages.tif", rgb, COLOUR, {"save_all": True, "append_images": [grey]}
    for end in ("png", "bmp", "gif", "tif"):
        yield f"palette.{end}", palette, shown, {}
    for end in ("png", "bmp", "tif"):
        yield f"one-bit.{end}", Image.fromarray(GREY > 99), 255 * (GREY > 99), {}
    for end in ("png", "gif"):
        yield f"palette-hole.{end}", palette, on_white(shown, hole), {"transparency": 0}
        second = [rgb.rotate(180)]
        yield f"moving.{end}", palette, shown, {"save_all": True, "append_images": second}
    yield "grey-hole.png", grey, on_white(GREY, 255 * (GREY != 60)), {"transparency": 60}
    corner = {"transparency": (0, 250, 20)}
    yield "colour-hole.png", rgb, on_white(COLOUR, 255 * (_x + _y > 0)), corner
    for end in ("png", "tif", "webp"):
        yield f"alpha.{end}", rgba, on_white(COLOUR), {"lossless": True}
        yield f"grey-alpha.{end}", Image.fromarray(np.dstack([GREY, ALPHA])), on_white(GREY), {}
    yield "unused-alpha.bmp", rgba, COLOUR, {}
    for end in ("jpg", "tif"):
        yield f"cmyk.{end}", rgb.convert("CMYK"), COLOUR, {}
    for turn, stored in STORED.items():
        tag = {"exif": b"Exif\0\0" + exif(turn, "<>"[turn % 2])}
        for end in ("jpg", "png", "webp", "tif"):
            how = tag if end == "tif" else tag | exact
            yield f"turn-{turn}.{end}", Image.fromarray(stored(COLOUR)), COLOUR, how
        yield f"grey-turn-{turn}.tif", Image.fromarray(stored(GREY)), GREY, tag
        for end in ("png", "webp"):
            image = Image.fromarray(stored(np.array(rgba)))
            yield f"alpha-turn-{turn}.{end}", image, on_white(COLOUR), tag | exact
    sideways, text = Image.fromarray(STORED[6](COLOUR)), PngInfo()
    yield "turn-6.avif", sideways, COLOUR, {"exif": exif(6), "quality": 98}
    yield "xmp-turn.jpg", sideways, COLOUR, {"xmp": b'<x tiff:Orientation="6"/>'}
    text.add_text("Raw profile type exif", f"\nexif\n26\n{exif(6).hex()}\n", zip=True)
    yield "text-turn.png", sideways, COLOUR, {"pnginfo": text}


def _deep(top):
    """Name, content and what it shows, to a model whose white is `top`."""
    grey, colour = (np.uint16((top / 255 * a).round()) for a in (GREY, COLOUR))
    alpha = 257 * np.uint16(ALPHA)
    rgba, unassociated = np.dstack([colour, alpha]), {"extrasamples": ["unassalpha"]}
    for name, values, shown in (("grey", grey, GREY), ("colour", colour, COLOUR)):
        yield f"deep-{name}.png", deep_png(values), shown
        yield f"deep-{name}.tif", tiff(values, compression="lzw"), shown
        yield f"deep-{name}-motorola.tif", tiff(values, byteorder=">"), shown
        yield f"deep-{name}-turn.png", deep_png(STORED[6](values), eXIf=exif(6)), shown
        for turn in (3, 6):
            yield f"deep-{name}-turn-{turn}.tif", tiff(STORED[turn](values), turn), shown
        head = b"P%d\n# A comment\n44 30\n65535\n" % (3 + values.ndim)
        yield f"deep-{name}.ppm", head + values.astype(">u2").tobytes(), shown
        hole = np.atleast_3d(values)[9, 9]
        solid = 255 * (np.atleast_3d(values) != hole).any(2)
        content = deep_png(values, tRNS=hole.astype(">u2").tobytes())
        yield f"deep-{name}-hole.png", content, on_white(shown, solid)
    yield "deep-alpha.png", deep_png(rgba), on_white(COLOUR)
    yield "deep-grey-alpha.png", deep_png(np.dstack([grey, alpha])), on_white(GREY)
    yield "deep-alpha.tif", tiff(rgba, **unassociated), on_white(COLOUR)
    multiplied = np.dstack([np.uint16(colour * (ALPHA[..., None] / 255)), alpha])
    yield "deep-multiplied.tif", tiff(multiplied, extrasamples=["assocalpha"]), on_white(COLOUR)
    yield "deep-spare-band.tif", tiff(rgba, extrasamples=["unspecified"]), COLOUR
    yield "deep-planes.tif", tiff(np.moveaxis(colour, 2, 0), planarconfig="separate"), COLOUR
    yield "deep-big.tif", tiff(grey, bigtiff=True), GREY
    if top == 4095:
        yield "deep-packed.tif", tiff(grey, bitspersample=12), GREY
    yield "deep-int32.tif", tiff(np.int32(grey)), GREY
    floats = np.float32(GREY / 255 * (1 if top == 65535 else top))
    yield "float.tif", tiff(floats), GREY
    yield "float-gaps.tif", tiff(np.where(_x == 7, np.nan, floats)), GREY * (_x != 7)
    hot = (_x == 5) & (_y == 5)
    yield "deep-hot-pixel.png", deep_png(np.where(hot, 65535, grey)), np.where(hot, 255, GREY)


def write_kinds(folder, top=65535):
    """Each file's path, with its pixels as height × width × 1 or 3."""
    Path(folder).mkdir(parents=True)
    found = {}
    for name, image, shown, how in _eight_bits():
        image.save(Path(folder, name), **how)
        found[name] = shown
    inverted = "white-is-zero.tif", tiff(255 - GREY, photometric="miniswhite"), GREY
    few = "few-levels.pgm", b"P5 44 30 63\n" + (GREY // 4).tobytes(), GREY // 4 * (255 / 63)
    for name, content, shown in (inverted, few, *_deep(top)):
        Path(folder, name).write_bytes(content)
        found[name] = shown
    return {str(Path(folder, name)): np.atleast_3d(shown) for name, shown in found.items()}
