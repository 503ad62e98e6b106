"""NVRTC: from a kernel in cuda_src to a cubin for one architecture. Needs no GPU and no CUDA headers."""

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from cuspear.runtime import libraries
from cuspear.runtime.kernel import Unit
from cuspear.runtime.libraries import checked

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the sources inside the package; a checkout has them beside it.
SOURCE_ROOT = _PACKAGE / "cuda_src" if (_PACKAGE / "cuda_src").is_dir() else _PACKAGE.parent / "cuda_src"

# Without --no-cache, NVRTC's own cache swallows the ptxas report that Resources is read from.
# The seed makes equal sources give equal cubins, so processes that race to fill the cache agree.
FLAGS = ("-std=c++20", "-default-device", "--ptxas-options=-v", "--no-cache", "-frandom-seed=0")


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


@dataclass(frozen=True)
class Resources:
    """What ptxas reported about a kernel."""

    registers: int
    local_bytes: int  # Stack frame: spills, and arrays that did not stay in registers.
    static_shared_bytes: int
    notes: list[str]  # Losses of speed, such as serialised wgmma.

    @classmethod
    def parse(cls, log: str) -> "Resources":
        def largest(pattern: str) -> int:
            return max(map(int, re.findall(pattern, log)), default=0)

        return cls(
            registers=largest(r"Used (\d+) registers"),
            local_bytes=largest(r"(\d+) bytes stack frame"),
            static_shared_bytes=largest(r"(\d+) bytes smem"),
            notes=re.findall(r"\(C75\d\d\).*", log),
        )


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    symbol: str
    resources: Resources


def nvrtc_version() -> str:
    return "{}.{}".format(*checked(libraries.nvrtc().nvrtcVersion()))


def fingerprint(unit: Unit, arch: str) -> str:
    """A digest of all that decides the kernel's behaviour, the text of each included header too."""
    source = unit.source()
    headers = [_read(path) for path in _included(source, SOURCE_ROOT, {})]
    return hashlib.sha256("\0".join([arch, *FLAGS, source, *headers]).encode()).hexdigest()[:32]


def _included(text: str, folder: Path, found: dict[Path, str]) -> dict[Path, str]:
    """Each file with its name in the #include. Like the compiler, this looks beside the includer first."""
    for name in _includes_in(text):
        path = next((p for p in _candidates(name, folder, SOURCE_ROOT) if p in found or p.is_file()), None)
        if path and path not in found:
            found[path] = name
            _included(_read(path), path.parent, found)
    return found


@functools.lru_cache(maxsize=1024)
def _candidates(name: str, *folders: Path) -> list[Path]:
    return [Path(os.path.normpath(folder / name)) for folder in folders]


@functools.lru_cache(maxsize=256)
def _includes_in(text: str) -> list[str]:
    return re.findall(r'^[ \t]*#\s*include\s*"(.+?)"', text, re.MULTILINE)


def _read(path: Path) -> str:
    return _read_version(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=256)
def _read_version(path: Path, _modified: int) -> str:
    return path.read_text(encoding="utf-8-sig", errors="backslashreplace")


def compile_unit(unit: Unit, arch: str) -> Compiled:
    """Run NVRTC. Threads can do so side by side."""
    nvrtc = libraries.nvrtc()
    # The headers go in as decoded text, since NVRTC cannot read a file that starts with a byte-order mark.
    headers = _included(unit.source(), SOURCE_ROOT, {})
    texts, names = [_read(path).encode() for path in headers], [name.encode() for name in headers.values()]
    if len(set(names)) < len(names):
        raise CompileError(
            f"{unit.kernel} includes two files by one name, among {', '.join(map(str, headers))}"
        )
    program = checked(nvrtc.nvrtcCreateProgram(unit.source().encode(), b"unit.cu", len(names), texts, names))
    try:
        entry_point = unit.entry_point.encode()
        checked(nvrtc.nvrtcAddNameExpression(program, entry_point))
        flags = [flag.encode() for flag in (f"-arch={arch}", *FLAGS)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.decode(errors="replace").rstrip("\0")
        if failed:
            raise CompileError(f"NVRTC {nvrtc_version()} cannot compile {unit.kernel} for {arch}:\n{log}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        symbol = checked(nvrtc.nvrtcGetLoweredName(program, entry_point)).decode()
        return Compiled(bytes(cubin), symbol, Resources.parse(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
