"""What the tests of compiling and of fresh processes share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from cuspear.dtypes import F32
from cuspear.ops.dispatch import copy, dry_run
from cuspear.runtime import libraries
from cuspear.runtime.target import Target

ROOT = Path(__file__).resolve().parents[1]


def _nvrtc_problem():
    try:
        libraries.nvrtc()
    except libraries.CudaUnavailableError as error:
        return str(error)
    return ""


needs_nvrtc = pytest.mark.skipif(bool(_nvrtc_problem()), reason=_nvrtc_problem())


def copy_unit(dtype=F32):
    """A kernel that is quick to compile."""
    with dry_run(Target()) as plans:
        copy(np.empty(64, F32), dtype=dtype)
    return plans[0].launches[0].unit


def start_python(code, *, blocked=(), cwd=ROOT, **environment):
    """Start a new interpreter in which the modules `blocked` cannot be imported."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
    search_path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": search_path, **{name: str(v) for name, v in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What a process printed. It must succeed."""
    with process:
        try:
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return stdout.strip()


def run_python(code, **options):
    return output_of(start_python(code, **options))
