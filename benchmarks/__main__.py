"""Times jaxmdp beside its peers, checks every answer, and prints a Markdown table."""

import argparse
import sys

import jax

from benchmarks.check import run_tests
from benchmarks.rows import ROWS
from benchmarks.timing import Timing, race
from benchmarks.workloads import Row, Settings

_MAIN_ROWS = ["solve/", "shared/", "gradient/"]
_HEADER = """\
| Work | jaxmdp, ms | Fastest peer, ms | Ratio | Reads | Memory | First call, s | Error |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def _milliseconds(timing: Timing) -> str:
    milliseconds = 1e3 * timing.seconds
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


def _report(row: Row, rounds: int, verbose: bool) -> str:
    timings = race(row.ours, row.peers, row.expected, rounds)
    for timing in timings * verbose:
        print(
            f"  {timing.name}: {_milliseconds(timing)} ms, error {timing.error:.0e}",
            file=sys.stderr,
        )
    ours = timings[: len(row.ours)]
    slowest = max(ours, key=lambda timing: timing.seconds)
    peer = min(timings[len(row.ours) :], key=lambda timing: timing.seconds)
    reads = ""
    if row.floor:
        reads = f"{slowest.seconds / race([row.floor], [], [], rounds)[0].seconds:.0f}"
    cells = [
        row.title,
        _milliseconds(slowest),
        f"{peer.name} {_milliseconds(peer)}",
        f"{peer.seconds / slowest.seconds:.1f}x",
        reads,
        f"{row.memory():.1f}" if row.memory else "",
        f"{ours[0].first_call:.1f} ({timings[len(ours)].first_call:.1f})",
        f"{max(timing.error for timing in ours):.0e} ({peer.error:.0e})" * bool(row.expected),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=_MAIN_ROWS, help=f"'all', or starts of: {', '.join(ROWS)}"
    )
    parser.add_argument("--check", action="store_true", help="run the tests first")
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--discount", type=float, default=0.99)
    parser.add_argument("--scale", type=int, help="multiplies batches (default 1, or 16 on a GPU)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="show every contender")
    options = parser.parse_args()
    names = [name for name in ROWS if options.rows == ["all"] or name.startswith((*options.rows,))]
    if not names:
        parser.error(f"no row starts with {' or '.join(options.rows)}")

    if options.check and not run_tests():
        sys.exit("Some tests failed, so nothing was timed.")

    jax.config.update("jax_enable_x64", options.float64)
    device = jax.devices()[0]
    settings = Settings(options.discount, options.scale or (1 if device.platform == "cpu" else 16))
    precision = "float64" if options.float64 else "float32"
    print(f"jax {jax.__version__}, {device.device_kind}, {precision}, discount {options.discount}")
    print(f"\n{_HEADER}")
    for name in names:
        print(_report(ROWS[name](settings), options.rounds, options.verbose), flush=True)


if __name__ == "__main__":
    main()
