"""Replacing a file so that readers see the old contents or the new, never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write. It becomes `path` if the block ends well, and is removed if not."""
    draft = path.with_name(f".cuspear-{os.urandom(8).hex()}.tmp")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
