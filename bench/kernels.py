"""Google Benchmark's figures for the kernels."""

import json
import os
import subprocess
from collections.abc import Iterator

from bench.jobs import BIN
from bench.options import Options
from bench.table import Row


def kernels(options: Options) -> Iterator[Row]:
    """The sums, the codes and the rebuild, on one thread."""
    flags = ["--benchmark_format=json", *(["--benchmark_filter=mean/float32/2/32768"] if options.quick else [])]
    output = subprocess.check_output([BIN / "bench_kernels", *flags], env=os.environ | {"OMP_NUM_THREADS": "1"})
    for result in json.loads(output)["benchmarks"]:
        rates = {"GB/s": result.get("bytes_per_second"), "GFLOP/s": result.get("FLOP/s")}
        ms = result["real_time"] * {"ns": 1e-6, "ms": 1}[result["time_unit"]]
        yield {"kernel": result["name"], "ms": ms} | {name: rate and rate / 1e9 for name, rate in rates.items()}
