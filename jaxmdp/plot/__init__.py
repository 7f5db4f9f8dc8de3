"""Matplotlib figures. Each function draws on `ax`, or on a new figure, and returns the `Axes`."""

from jaxmdp.plot.curves import learning_curves, value_against_discount
from jaxmdp.plot.graph import transition_graph
from jaxmdp.plot.maps import gridworld
from jaxmdp.plot.polytope import value_polytope

__all__ = [
    "gridworld",
    "learning_curves",
    "transition_graph",
    "value_against_discount",
    "value_polytope",
]
