"""Running the tests on the default device, with nothing but pytest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_MAX_PROCESSES = 12
# The tests of the kernels, which differ between devices. The longest come first.
_SUBJECTS = (
    *("accuracy", "batching", "cases", "derivatives", "successors", "undiscounted", "solve"),
    *("average", "soft", "finite_horizon", "evaluation", "trajectories", "large_models", "on_chip"),
)


def _passes(path: Path) -> bool:
    # Compiling takes most of the time, so processes pay off and threads within them do not.
    environment = os.environ | {
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
    report = result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
    print(f"{path.name}: {report}", flush=True)
    return result.returncode == 0


def run_tests() -> bool:
    """Runs each file in a process of its own."""
    paths = [_ROOT / "tests" / f"test_{subject}.py" for subject in _SUBJECTS]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PROCESSES)) as pool:
        return all(list(pool.map(_passes, paths)))
