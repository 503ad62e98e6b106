"""How long a new process takes to import cuspear and to run the quick start, with empty and warm caches.

The caches are cuspear's, CuPy's and the driver's, all in a temporary folder. The warm run fails if it adds
anything to them, and either run fails if its results are wrong.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from cuspear.cli import options, output
from cuspear.cli.bench import required_gpu

EXAMPLE = Path(__file__).with_name("startup_example.py")
CACHE_VARIABLES = ("CUSPEAR_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
IMPORT_RUNS = 5
IMPORT_TARGET_S, FIRST_RESULT_TARGET_S = 0.3, 5
TOLERANCE = 2.0**-6  # The layer rounds to bfloat16 several times on the way.


@dataclass(frozen=True)
class Run:
    seconds: dict[str, float]  # From the start of the process to the end of each step.
    errors: list[float]
    kernels_compiled: int
    files_cached: list[str]


def import_seconds() -> float:
    code = "import time; start = time.perf_counter(); import cuspear; print(time.perf_counter() - start)"
    return statistics.median(float(_python("-c", code)) for _ in range(IMPORT_RUNS))


def run_example(caches: Path, device: str) -> Run:
    before = _files(caches)
    start = time.monotonic()  # All processes share this clock.
    folders = {name: str(caches / name) for name in CACHE_VARIABLES}
    printed = json.loads(_python(str(EXAMPLE), CUSPEAR_DEVICE=device, **folders))
    added = sorted(name for name, _ in _files(caches) - before)
    return Run(
        {step: moment - start for step, moment in printed["clock"].items()},
        printed["errors"],
        sum(name.endswith(".cubin") for name in added),
        added,
    )


def _python(*arguments: str, **environment: str) -> str:
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise click.ClickException(f"the timed process exited with {done.returncode}")
    return done.stdout


def _files(folder: Path) -> set[tuple[str, int]]:
    """With their inodes, so that an entry that was replaced counts as new."""
    return {
        (str(path.relative_to(folder)), path.stat().st_ino) for path in folder.rglob("*") if path.is_file()
    }


def _problems(cold: Run, warm: Run) -> list[tuple[str, str]]:
    problems = [
        (name, f"its results are off by {run.errors} of their largest values")
        for name, run in {"empty caches": cold, "warm caches": warm}.items()
        if not all(error <= TOLERANCE for error in run.errors)
    ]
    if not cold.kernels_compiled:
        problems.append(("empty caches", "nothing was compiled, so the caches in use were not these"))
    if warm.files_cached:
        problems.append(("warm caches", f"it compiled {', '.join(warm.files_cached)}"))
    return problems


@click.command(help=__doc__, context_settings={"help_option_names": ["-h", "--help"]})
@options.json_option
def main(json_path: Path | None) -> None:
    device = required_gpu()
    importing = import_seconds()
    with tempfile.TemporaryDirectory(prefix="cuspear-startup-") as folder:
        cold, warm = run_example(Path(folder), device), run_example(Path(folder), device)

    table = output.table(["seconds from the start until"], ["empty caches", "warm caches"])
    for step in cold.seconds:
        table.add_row(step, f"{cold.seconds[step]:.2f}", f"{warm.seconds[step]:.2f}")
    output.show(table)
    output.show(f"Import alone: {importing:.3f} s, the median of {IMPORT_RUNS}; target {IMPORT_TARGET_S} s.")
    output.show(f"First result: {cold.seconds['first result']:.2f} s; target {FIRST_RESULT_TARGET_S} s.")
    output.show(f"Kernels compiled: {cold.kernels_compiled}, then {warm.kernels_compiled}.")
    output.show_problems(problems := _problems(cold, warm))
    results = {"import_seconds": importing, "empty_caches": asdict(cold), "warm_caches": asdict(warm)}
    output.finish(not problems, json_path, device, results)


if __name__ == "__main__":
    main()
