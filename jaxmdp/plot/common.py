"""What the figures share: colours, axes, legends and names."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmdp.core.transitions import one_model
from jaxmdp.interop.entries import require_single
from jaxmdp.interop.named import NamedMDP
from jaxmdp.model import MDP
from jaxmdp.policy_checks import checked_policy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart, less the pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("solid", "dashed", "dashdot", "dotted")
# A name such as "$5 to $10" is not a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def line_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def axes(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need Matplotlib: pip install matplotlib.") from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Any], **options: Any) -> None:
    # Names are set afterwards, as Matplotlib may drop those that start with an underscore.
    texts = ax.legend(handles, ["name"] * len(names), **options).get_texts()
    for text, name in zip(texts, names, strict=True):
        text.set(text=str(name), **PLAIN)


def named(model: MDP | NamedMDP) -> NamedMDP:
    """One concrete model, with numbers for names if it has none."""
    if isinstance(model, NamedMDP):
        require_single(model.mdp)
        return model
    require_single(model)
    return NamedMDP(model, range(model.num_states), range(model.num_actions))


def action_weights(mdp: MDP, policy: Any) -> np.ndarray:
    """A checked policy as `[S, A]` probabilities."""
    return np.asarray(one_model.action_weights(mdp.transition, checked_policy(mdp, policy)))


def quantity(mdp: MDP) -> str:
    return "Cost" if mdp.minimize else "Value"
