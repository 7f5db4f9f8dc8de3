import gc
import importlib.util
import os

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest

# Compiling takes most of the tests' time, and on a CPU these flags cut it by half or more. They
# change rounding, so CI runs the accuracy tests again with XLA_FLAGS set and empty.
if not importlib.util.find_spec("jax_plugins"):
    flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    flags += " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    os.environ.setdefault("XLA_FLAGS", flags)

# The library has to work for users who turn these on.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

# Tracing is quicker without recording where it was, and with fewer garbage collections.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def short_collections():
    """JAX's caches hold millions of objects, which every full collection would visit again."""
    gc.freeze()


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.slow)])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def default_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
