"""What can be done with transitions, dense or listed. No solver knows how they are stored.

A kernel gets one of the `Transitions` classes, which have the same methods. Code outside kernels
calls the functions of `one_model`.
"""

from typing import TypeGuard

from jaxmdp.core.transitions.dense import Interleaved, Inverted, Stacked
from jaxmdp.core.transitions.listed import Listed
from jaxmdp.core.transitions.split import Split

Transitions = Stacked | Interleaved | Listed | Split


def matrix_free(transitions: Transitions) -> bool:
    """Whether chains are too large for a matrix, so that each use of their factors iterates."""
    if isinstance(transitions, Listed):
        return transitions.matrix_free
    return isinstance(transitions, Split)


def inverts(transitions: Transitions) -> TypeGuard[Interleaved | Inverted]:
    """Whether a chain's factors are its inverse, with every entry accurate."""
    return isinstance(transitions, Interleaved | Inverted)
