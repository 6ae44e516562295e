"""The lines that run a model's ONNX file on one photo, as `search predict` runs the model."""

from densenas.core.graphs.quantization import Int8Form, weight_levels
from densenas.core.sources.model_header import Preprocessing

_OPENING = """\
import json, os
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import numpy as np, onnxruntime
from PIL import Image, ImageOps

options = onnxruntime.SessionOptions()
{exact}session = onnxruntime.InferenceSession("model.onnx", options)
meta = session.get_modelmeta().custom_metadata_map
names, how = json.loads(meta["class_names"]), json.loads(meta["preprocessing"])
image = ImageOps.exif_transpose(Image.open("photo.jpg"))
"""
_EXACT = """\
# On an x86 CPU without VNNI, this file's sums would overflow, and its answers be wrong.
options.add_session_config_entry("session.x64quantprecision", "1")
"""
_DEEP = """\
if image.mode[0] in "IF":  # Grey, with more than 8 bits.
    low, high = how.get("pixel_range", (0, 65535))
    levels = np.nan_to_num((np.asarray(image, float) - low) * 255 / (high - low))
    image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
"""
_CROP = """\
scale = how["crop_fraction"] * min(image.width / width, image.height / height)
left, top = (image.width - scale * width) / 2, (image.height - scale * height) / 2
box = left, top, image.width - left, image.height - top
"""
_CLOSING = """\
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
height, width = how["input_size"]
{crop}image = image.convert("{mode}").resize((width, height), Image.{resampling}{box})
values = ((np.atleast_3d(image) / 255 - how["mean"]) / how["std"]).transpose(2, 0, 1)
size = session.get_inputs()[0].shape[0]
batch = np.float32([values] * (size if isinstance(size, int) else 1))
logits = session.run(None, {{"images": batch}})[0][0] / float(meta.get("temperature", 1))
probabilities = np.exp(logits - np.logaddexp.reduce(logits))
print(names[probabilities.argmax()], probabilities.max())"""


def onnx_snippet(how: Preprocessing, form: Int8Form | None) -> str:
    grey, cropped = len(how.mean) == 1, bool(how.crop_fraction)
    closing = _CLOSING.format(
        crop=_CROP * cropped,
        box=", box" * cropped,
        mode="L" if grey else "RGB",
        resampling=how.interpolation.upper(),
    )
    return (
        _OPENING.format(exact=_EXACT * bool(form and weight_levels(form) == 127)) + _DEEP + closing
    )
