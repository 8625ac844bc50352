"""What the benchmarks share: peers in their own environments, interleaved rounds and one table."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ENVIRONMENTS = Path(os.environ.get("TORCHPORT_ENVS", Path.home() / ".cache/torchport"))
TF1_PYTHON = ENVIRONMENTS / "tf1/bin/python"
TF2_PYTHON = ENVIRONMENTS / "tf2/bin/python"
PEERS = Path(__file__).parent / "peers"

# Linux counts the parent's memory in a child's peak, so a small process starts the one measured.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, usage.ru_maxrss, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_mb: float | None = None
    output: str = ""


def run_process(*command: object) -> Sample:
    """Time a whole process, and take its peak memory and standard output."""
    with tempfile.NamedTemporaryFile("r") as report:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, report.name, *map(str, command)],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
        seconds, peak_kb = map(float, report.read().split())
    return Sample(seconds, peak_kb / 1024, done.stdout)


def time_calls(function: Callable[[], object], calls: int = 1) -> Sample:
    """The mean time of a call in this process."""
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return Sample((time.perf_counter() - start) / calls)


def compare(
    title: str, contenders: Mapping[str, Callable[[], Sample]], rounds: int = 5
) -> dict[str, list[Sample]]:
    """Run the contenders in turn, `rounds` times, and print each as a ratio to the first."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    peer = median_seconds(next(iter(samples.values())))
    print(f"\n{title}\n  {'':<28}{'median':>11}{'min':>11}{'max':>11}{'ratio':>8}{'peak MB':>9}")
    for name, taken in samples.items():
        times = [sample.seconds for sample in taken]
        peaks = [sample.peak_mb for sample in taken if sample.peak_mb is not None]
        spread = "".join(
            f"{_duration(t):>11}" for t in (median_seconds(taken), min(times), max(times))
        )
        peak = f"{max(peaks):.0f}" if peaks else "-"
        print(f"  {name:<28}{spread}{median_seconds(taken) / peer:>8.3f}{peak:>9}", flush=True)
    return samples


def median_seconds(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.4g} ms"
