"""The loader's samples per second, and its peak memory as the number of shards grows.

    python benchmarks/loader.py [--shards 8 32 128]

Batches are shuffled, hold 64 windows of up to 256 tokens and check their contract. There are no
workers. Each size is measured in a fresh process, over whole passes, loading included.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from training import write_workload

from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.loader import batches
from ehrpipe.tensors.windows import WindowRule

SUBJECTS_PER_SHARD = 5000
PASSES = 3


def peak_megabytes() -> float:
    """Linux only. getrusage would report the parent's peak, if that was higher."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def measure(prepared: Prepared) -> tuple[int, float, float]:
    """Samples in a pass, samples per second, and megabytes above those of the imports."""
    before = peak_megabytes()
    rates = []
    for seed in range(PASSES):
        start = time.perf_counter()
        loader = batches(prepared, "train", WindowRule(256), batch_size=64, shuffle=True, seed=seed)
        samples = sum(len(batch.codes) for batch in loader)
        rates.append(samples / (time.perf_counter() - start))
    return samples, statistics.median(rates), peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, nargs="+", default=[8, 32, 128])
    counts = parser.parse_args().shards
    with tempfile.TemporaryDirectory() as folder:
        whole = write_workload(Path(folder), max(counts), SUBJECTS_PER_SHARD)
        print(f"{'shards':>6}{'samples':>12}{'samples/s':>12}{'peak MB':>10}")
        for count in counts:
            prepared = replace(whole, shards=whole.shards[:count], labels=whole.labels[:count])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                samples, rate, megabytes = process.submit(measure, prepared).result()
            print(f"{count:>6}{samples:>12,}{rate:>12,.0f}{megabytes:>10.0f}")


if __name__ == "__main__":
    main()
