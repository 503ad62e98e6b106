"""Cubins on disk. An entry is NAME.cubin and NAME.json, which holds the symbol and the cubin's checksum."""

import atexit
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from cuspear.atomic import replacing
from cuspear.runtime import compiler
from cuspear.runtime.compiler import Compiled, Resources
from cuspear.runtime.kernel import Unit

_ENTRY_FILE = re.compile(r".+-sm_\w+-[0-9a-f]{32}\.(cubin|json)")
_entry_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_fallback_lock = threading.Lock()


@dataclass(frozen=True)
class Cubin:
    path: Path
    symbol: str
    resources: Resources
    was_cached: bool


def directory() -> Path:
    """CUSPEAR_CACHE_DIR, or `cuspear` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cuspear")
    return Path(os.path.expanduser(os.environ.get("CUSPEAR_CACHE_DIR") or default))


def files() -> list[Path]:
    """The cache's own files. The folder may hold others."""
    return sorted(path for path in directory().glob("*") if _ENTRY_FILE.fullmatch(path.name))


def fetch(unit: Unit, arch: str, *, rebuild: bool = False) -> Cubin:
    """The cubin of `unit`, compiled now unless an intact entry exists."""
    name = f"{unit.kernel.name.replace('::', '_').lstrip('_')}-{arch}-{compiler.fingerprint(unit, arch)}"
    with _entry_locks[name]:
        if not rebuild and (cubin := _read(directory() / f"{name}.cubin")):
            return cubin
        compiled = compiler.compile_unit(unit, arch)
        try:
            return _write(directory() / f"{name}.cubin", compiled)
        except OSError as error:
            with _fallback_lock:
                fallback = _temporary_stand_in(directory(), error.strerror)
            return _write(fallback / f"{name}.cubin", compiled)


def fetch_all(jobs: Iterable[tuple[Unit, str]], workers: int | None = None) -> Iterator[Cubin]:
    """`fetch` for each (unit, arch), in parallel; the results come in order."""
    pool = ThreadPoolExecutor(workers or os.cpu_count())
    try:
        yield from pool.map(lambda job: fetch(*job), jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def _read(path: Path) -> Cubin | None:
    try:
        record = json.loads(path.with_suffix(".json").read_bytes())
        if _checksum(path.read_bytes(), record["symbol"]) != record["checksum"]:
            return None
        return Cubin(path, record["symbol"], Resources(**record["resources"]), was_cached=True)
    except (OSError, ValueError, KeyError, TypeError):
        return None  # Missing or damaged: either way it is rebuilt.


def _write(path: Path, compiled: Compiled) -> Cubin:
    record = {
        "symbol": compiled.symbol,
        "checksum": _checksum(compiled.cubin, compiled.symbol),
        "resources": asdict(compiled.resources),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(compiled.cubin)
    with replacing(path.with_suffix(".json")) as draft:
        draft.write_text(json.dumps(record))
    return Cubin(path, compiled.symbol, compiled.resources, was_cached=False)


def _checksum(cubin: bytes, symbol: str) -> str:
    return hashlib.sha256(cubin + str(symbol).encode()).hexdigest()


@functools.cache
def _temporary_stand_in(unwritable: Path, reason: str) -> Path:
    warnings.warn(
        f"cuspear cannot write to its kernel cache {unwritable} ({reason}), so each process will compile "
        "again. Set CUSPEAR_CACHE_DIR to a writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )
    folder = tempfile.mkdtemp(prefix="cuspear-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
