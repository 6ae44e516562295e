"""Writing a network in another of the formats that are read."""

from pathlib import Path

from densenas.core.networks.loading import load_model
from densenas.core.sources.finding import load_architecture
from densenas.core.sources.net_config import net_config_text
from densenas.core.spaces.architecture import Architecture
from densenas.core.storage.writing import StrPath, write_new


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
