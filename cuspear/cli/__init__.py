"""The `cuspear` command."""

from typing import Any

import click

from cuspear.cli.bench import bench
from cuspear.cli.bench_attention import attention_command, sam_command
from cuspear.cli.bench_gemm import gemm_command
from cuspear.cli.bench_vision import vision_command
from cuspear.cli.cache import cache
from cuspear.cli.compile import compile_command
from cuspear.cli.info import info
from cuspear.cli.selftest import selftest
from cuspear.runtime.libraries import CudaUnavailableError
from cuspear.version import __version__

bench.own_commands["gemm"] = gemm_command
bench.own_commands["attention"] = attention_command
bench.own_commands["sam"] = sam_command
bench.own_commands["vision"] = vision_command


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CudaUnavailableError as error:
            raise click.ClickException(" ".join(str(error).split())) from error


@click.group(
    cls=_Main,
    commands=[info, selftest, bench, compile_command, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="cuspear")
def main() -> None:
    """Inspect, check and time cuspear's GPU kernels."""
