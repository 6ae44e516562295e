"""Writing a network in another of the formats that are read."""

from pathlib import Path

from densenas.core.arch import Architecture
from densenas.core.files import StrPath, write_new
from densenas.core.net_config import net_config_text
from densenas.core.run import load_architecture, load_model


def convert(source: StrPath | Architecture, out: StrPath, *, force: bool = False) -> None:
    """Write a network in another format.

    Args:
        source: A run, a model, an architecture or its file, or a published or pretrained network.
        out: A `.json` architecture, a `.safetensors` model, or else the authors' `net_config`.
        force: Replace an earlier result.

    Raises:
        DensenasError: The format cannot hold this network, or `out` holds something else.
    """
    suffix = Path(out).suffix
    if suffix == ".safetensors":
        content = load_model(source).to_bytes()
    elif suffix == ".json":
        content = load_architecture(source).to_bytes()
    else:
        content = net_config_text(load_architecture(source)).encode()
    write_new(out, content, force)
