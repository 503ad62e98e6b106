"""Replacing the files of a checkpoint all at once.

1. They are written to a draft folder inside the checkpoint's, and flushed to disk.
2. The draft is renamed to COMMITTED. That one step is the save: readers look there first.
3. The old config.json goes, the files move up, and the new config.json moves last.

Wherever a process dies, a reader finds the old checkpoint or the new one, and the next save tidies up. Even
a program that knows nothing of this never sees the config.json of one save beside the weights of another.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cuspear.files import save
from cuspear.models.checkpoint import COMMITTED, WEIGHTS, Checkpoint
from cuspear.nn.parameters import Tensors

CONFIG, OPTIMIZER = "config.json", "optimizer.safetensors"
_DRAFT_PREFIX = ".cuspear-draft-"


def save_checkpoint(
    folder: Path, config: Mapping[str, Any], weights: Tensors, optimizer: Tensors | None
) -> None:
    """Other files in `folder` stay, but for the optimiser's state of an earlier save."""
    folder.mkdir(parents=True, exist_ok=True)
    _finish(folder)
    for abandoned in list(folder.glob(f"{_DRAFT_PREFIX}*")):
        # Renamed first: if its writer lives, that one then fails, and cannot commit a part of its files.
        shutil.rmtree(abandoned.rename(_new_draft(folder)))

    draft = _new_draft(folder)
    draft.mkdir()
    try:
        save(weights, draft / WEIGHTS)
        if optimizer is not None:
            save(optimizer, draft / OPTIMIZER)
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        _flush(draft / CONFIG)
        _flush(draft)
        draft.rename(folder / COMMITTED)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _finish(folder)


@contextlib.contextmanager
def same_save(checkpoint: Checkpoint) -> Iterator[None]:
    """Refuse what the block has read, or failed to read, if another save has landed since the config's."""
    try:
        yield
    finally:
        if checkpoint.folder and Checkpoint(checkpoint.folder).config != checkpoint.config:
            raise ValueError(f"{checkpoint.source} has been saved again since loading began; load it anew")


def _finish(folder: Path) -> None:
    """Step 3, from wherever it has got to."""
    committed = folder / COMMITTED
    if not committed.is_dir():
        return
    _flush(folder)
    if (committed / CONFIG).exists():
        (folder / CONFIG).unlink(missing_ok=True)
        # The weights move first, so while they are here any optimiser's state above is the old one.
        if (committed / WEIGHTS).exists():
            (folder / OPTIMIZER).unlink(missing_ok=True)
        for name in (WEIGHTS, OPTIMIZER, CONFIG):
            if (committed / name).exists():
                _flush(folder)
                os.replace(committed / name, folder / name)
    _flush(folder)
    committed.rmdir()


def _new_draft(folder: Path) -> Path:
    return folder / f"{_DRAFT_PREFIX}{os.urandom(8).hex()}"


def _flush(path: Path) -> None:
    """Of a file or a folder, so that the order of the steps holds through a power cut too."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
