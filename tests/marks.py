import pytest


def slow(*values, **options):
    """A case that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)
