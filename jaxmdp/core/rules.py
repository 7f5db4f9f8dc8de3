"""Helpers for custom derivative rules."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def keeping_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """Protects a `custom_jvp` function from losing its rule.

    When `scan` hoists constants out of a loop that is being differentiated, JAX can replace such a
    call by its body, and second derivatives are then silently wrong. It never looks inside a
    checkpoint, and this one recomputes nothing.
    """
    everything = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(function, prevent_cse=False, policy=everything)


def from_reverse_rule(
    pull_back: Callable[[Array], Array], tangent: Array, output: Array | None = None
) -> Array:
    """The `output`'s tangent, in a form for which reverse mode runs `pull_back` as written.

    By default the output is shaped like the input.
    """
    return jax.linear_transpose(pull_back, tangent if output is None else output)(tangent)[0]


def jvp_of_perturbed(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The output's tangent, at no cost for the inputs that are not being differentiated."""
    leaves, structure = jax.tree.flatten(primals)
    perturbed = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_perturbed(moved: dict[int, Array]) -> Any:
        return function(
            *jax.tree.unflatten(structure, [moved.get(*item) for item in enumerate(leaves)])
        )

    return jax.jvp(of_perturbed, ({index: leaves[index] for index in perturbed},), (perturbed,))[1]
