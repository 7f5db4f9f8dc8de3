"""Sphinx settings. Build with `sphinx-build docs html`."""

import re

project = "jaxmdp"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
myst_heading_anchors = 3
napoleon_use_ivar = True
autodoc_default_options = {"members": True, "imported-members": True}
autodoc_typehints = "none"  # docstrings give the shapes, and most arguments take any array


def _quote_shapes(app, what, name, obj, options, lines):
    """The star in a shape such as `*batch S` would otherwise start an emphasis."""
    lines[:] = [re.sub(r"^(:vartype \w+:) (.*)", _as_literal, line) for line in lines]


def _as_literal(match):
    short = re.sub(r"~?(\w+\.)+", "", match[2])
    return f"{match[1]} ``{short}``"


def setup(app):
    app.connect("autodoc-process-docstring", _quote_shapes, priority=900)
