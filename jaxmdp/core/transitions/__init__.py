"""What can be done with transitions, dense or listed. No solver knows how they are stored.

A kernel gets one of the `Transitions` classes, which have the same methods. Code outside kernels
calls the functions of `one_model`.
"""

from typing import TypeGuard

from jaxmdp.core.transitions.dense import Interleaved, Stacked
from jaxmdp.core.transitions.listed import Listed
from jaxmdp.core.transitions.split import Split

Transitions = Stacked | Interleaved | Split


def matrix_free(transitions: Transitions) -> TypeGuard[Split]:
    """Whether chains are too large for a matrix, so that each use of their factors iterates."""
    return isinstance(transitions, Split) and transitions.matrix_free


def as_dense(chain: Transitions) -> Stacked | Interleaved:
    """A chain in a layout that has its whole matrix. One that is sharded by state has none."""
    if isinstance(chain, Listed):
        return chain.stacked()
    assert not isinstance(chain, Split)
    return chain
