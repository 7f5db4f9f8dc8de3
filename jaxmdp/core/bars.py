"""The optional dependency behind `progress=True`."""

from typing import Any


def bar_class() -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install tqdm.") from None
    return tqdm
