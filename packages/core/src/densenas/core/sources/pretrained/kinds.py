"""Which kind of pretrained network a name or a path means, if any."""

from pathlib import Path

from densenas.core.sources.pretrained.base import Pretrained
from densenas.core.sources.pretrained.checkpoint import Checkpoint, is_checkpoint
from densenas.core.sources.pretrained.hub import is_pretrained
from densenas.core.sources.pretrained.timm_folder import TimmFolder
from densenas.core.storage.writing import StrPath


def open_pretrained(source: StrPath) -> Pretrained | None:
    if is_pretrained(source):
        return TimmFolder(source)
    return Checkpoint(Path(source)) if is_checkpoint(Path(source)) else None
