"""Compile, launch, check and time a kernel of your own, from own_kernel.cu. With no GPU it only compiles."""

from pathlib import Path

import numpy as np

import cuspear as cs

ROWS, COLUMNS, WARPS = 8192, 1024, 4
row_scale = cs.Kernel(Path(__file__).with_suffix(".cu"), "row_scale", T=cs.bfloat16)


def main() -> None:
    x = cs.randn((ROWS, COLUMNS), rng=0, device="cuda" if cs.cuda_available() else "cpu")
    y = x.copy()
    fields = {"y": y, "x": x, "rows": ROWS, "columns": COLUMNS}
    if not cs.cuda_available():
        print(f"No GPU. For an H100 the kernel takes {row_scale.compile(**fields).registers} registers.")
        return

    def run() -> None:
        row_scale(grid=ROWS // WARPS, block=(32, WARPS), **fields)

    run()
    expected = cs.asnumpy(x) / np.abs(cs.asnumpy(x)).max(axis=1, keepdims=True)
    np.testing.assert_allclose(cs.asnumpy(y), expected, rtol=2**-8)
    print("It matches NumPy:", cs.profiler.measure(run, nbytes=x.nbytes + y.nbytes))


if __name__ == "__main__":
    main()
