"""Refusing work that cannot fit, before the operating system kills the process for trying."""

import math
import os

import jax
import numpy as np
from jax.typing import DTypeLike


def device_bytes() -> float:
    """The memory of the default device, or infinity if it does not say."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


def require_room(what: str, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Raises `MemoryError` unless the device can hold such an array and a working copy."""
    needed, limit = 2 * math.prod(shape) * np.dtype(dtype).itemsize, device_bytes()
    if needed > limit:
        raise MemoryError(
            f"{what} of shape {shape} needs {needed / 1e9:,.1f} GB with its working copy, but the "
            f"device has {limit / 1e9:,.1f} GB. Use fewer states or a smaller batch."
        )
