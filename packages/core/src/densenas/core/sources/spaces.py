"""Finding the space that a name or a path means."""

from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.model_header import ModelHeader
from densenas.core.sources.pretrained.hub import EXAMPLE
from densenas.core.sources.pretrained.kinds import open_pretrained
from densenas.core.spaces.dense import Space, load_preset, preset_names
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import ParentSpace
from densenas.core.storage.files import read_toml
from densenas.core.storage.run_folder import RunFolder
from densenas.core.storage.tensor_headers import load_header
from densenas.core.storage.writing import StrPath

# What the space `pretrained` chooses from, the lightest first.
PARENTS = (
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/efficientnet_b2.ra_in1k",
)


def load_space(source: StrPath) -> AnySpace:
    """Load a search space.

    `source` is a preset's name, a TOML file, a pretrained network, a checkpoint, a trained run or
    model, or `pretrained` for the lightest of those that `densenas run` chooses from. Raises
    `DensenasError` if the name is unknown, or the file is not a valid space.
    """
    if source in preset_names():
        return load_preset(str(source))
    if source == "pretrained" and not Path(source).exists():
        source = PARENTS[0]
    if found := open_pretrained(source):
        return ParentSpace.of(found.name, found.architecture)
    model = RunFolder(source).model if Path(source).is_dir() else Path(source)
    if model.suffix == ".safetensors" and model.is_file():
        return ParentSpace.of(str(model.resolve()), load_header(model, ModelHeader).architecture)
    if not Path(source).is_file():
        raise DensenasError(
            f"No space '{source}'. Give a TOML file, a trained run, a checkpoint, a pretrained "
            f"network such as {EXAMPLE}, or one of: {', '.join(preset_names())}, pretrained."
        )
    return Space.parse({"name": Path(source).stem, **read_toml(source)}, str(source))


def with_weights_of(parent: StrPath, space: AnySpace) -> AnySpace:
    """A table holds for any weights of its parent's shapes, wherever they lie."""
    if not (space.parent_name and (name := load_space(parent).parent_name)):
        raise DensenasError(
            "--lut already sets the space and the backend. Remove --space, or remove --lut."
        )
    return space.replace(name=name)
