"""Where the tests find the benchmarks."""

from pathlib import Path

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"
