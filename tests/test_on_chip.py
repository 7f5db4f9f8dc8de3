"""The GPU kernel that inverts chains."""

import jax
import numpy as np
import pytest
import scipy.sparse.csgraph

from jaxmdp.core.factoring import on_chip
from jaxmdp.core.scheduling import batching
from tests import models, reference
from tests.test_batching import lowered_for_cuda


def arguments(rng, size, dtype):
    transition, _ = models.assorted(rng, size, 1, dtype, each=3)
    leak = np.full((1, size), 1e-4)
    return transition[:, :, 0], (1 - leak).astype(dtype), leak.astype(dtype)


def test_it_lowers_for_cuda(rng, dtype):
    assert "mosaic_gpu" in lowered_for_cuda(on_chip.invert, *arguments(rng, 37, dtype))


@pytest.mark.parametrize("size", [1, 3, 8, 17, 32, 33, 64, 101, 128])
def test_every_entry_is_accurate_and_members_are_isolated(rng, dtype, size):
    if not batching._runs_on_chip() or size * dtype.itemsize > 512:
        pytest.skip("needs a Hopper GPU, and a matrix that fits its registers")
    chains, discount, leak = arguments(rng, size, dtype)
    chains[0] = np.nan
    found = np.asarray(jax.jit(on_chip.invert)(chains, discount, leak))
    for chain, inverse in zip(chains[1:], found[1:], strict=True):
        expected = reference.visits(chain[:, None], 0.9999, np.zeros(size, int))
        # The reference has rounding where no path leads.
        expected[np.isinf(scipy.sparse.csgraph.shortest_path(chain > 0))] = 0
        np.testing.assert_allclose(inverse, expected, rtol=reference.RTOL[dtype], atol=1e-11)
