"""Models from other libraries and formats, and back."""

from jaxmdp.interop.named import NamedMDP
from jaxmdp.interop.rows import from_rows
from jaxmdp.interop.storage import (
    successors_from_dense,
    successors_from_scipy,
    successors_to_dense,
    successors_to_scipy,
)
from jaxmdp.interop.toolboxes import from_mdptoolbox, from_quantecon
from jaxmdp.interop.toy_text import from_gymnasium, to_gymnasium

__all__ = [
    "NamedMDP",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "from_rows",
    "successors_from_dense",
    "successors_from_scipy",
    "successors_to_dense",
    "successors_to_scipy",
    "to_gymnasium",
]
