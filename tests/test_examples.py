"""The scripts in examples/ run, and what they print is right."""

import re

from toolchain import ROOT, run_python

from cuspear.dtypes import BF16
from cuspear.testing.case import ROUNDED_ONCE


def test_the_quick_start_says_where_it_runs_and_streams_the_same_result(device):
    script = ROOT / "examples/quickstart.py"
    output = run_python(f"import runpy; runpy.run_path({str(script)!r})", CUSPEAR_DEVICE=device)
    place, batch = ("CPU", 4) if device == "cpu" else ("GPU", 1024)
    assert output.startswith(f"Running on the {place}")
    assert f"y is bfloat16 ({batch}, 128, 512)" in output
    assert f"dx is bfloat16 ({batch}, 128, 512)" in output
    assert "proj_out.weight is float32 (512, 512)" in output
    # Each of the two results is rounded.
    assert float(re.search(r"from one call by (\S+)", output)[1]) <= 2 * ROUNDED_ONCE[BF16]
