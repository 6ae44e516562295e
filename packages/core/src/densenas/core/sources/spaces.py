"""Finding the space that a name or a path means."""

from pathlib import Path

from densenas.core.errors import DensenasError
from densenas.core.sources.pretrained.fetching import is_pretrained
from densenas.core.sources.pretrained.hub import EXAMPLE
from densenas.core.sources.pretrained.reading import Pretrained
from densenas.core.spaces.dense import Space, load_preset, preset_names
from densenas.core.spaces.kinds import AnySpace
from densenas.core.spaces.parent import ParentSpace
from densenas.core.storage.reading import read_toml
from densenas.core.storage.writing import StrPath

# What the space `pretrained` chooses from, the lightest first.
PARENTS = (
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "timm/efficientnet_b0.ra_in1k",
)


def load_space(source: StrPath) -> AnySpace:
    """Load a search space.

    Args:
        source: A preset's name, a TOML file, a pretrained network, or `pretrained` for the
            lightest of those that `densenas run` chooses from.

    Returns:
        The space.

    Raises:
        DensenasError: The name is unknown, or the file is not a valid space.
    """
    if source in preset_names():
        return load_preset(str(source))
    if source == "pretrained" and not Path(source).exists():
        source = PARENTS[0]
    if is_pretrained(source):
        found = Pretrained(source)
        return ParentSpace.of(found.name, found.architecture)
    if not Path(source).is_file():
        raise DensenasError(
            f"No space '{source}'. Give a TOML file, a pretrained network such as {EXAMPLE}, "
            f"or one of: {', '.join(preset_names())}, pretrained."
        )
    return Space.parse({"name": Path(source).stem, **read_toml(source)}, str(source))
