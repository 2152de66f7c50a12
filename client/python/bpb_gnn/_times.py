"""Encoding of seed times for the native module."""

from typing import Any

import numpy as np

from ._graph import as_array

# Maps each datetime64 unit that is not a fixed integer number of nanoseconds to one that is.
REPLACED_UNITS = {"Y": "D", "M": "D", "generic": "D", "ps": "ns", "fs": "ns", "as": "ns"}


def encode_times(times: Any) -> dict[str, Any] | None:
    """Return an array of numbers or of timestamps as bytes, without rounding any of them."""
    if times is None:
        return None
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        # pandas converts time-zone-aware timestamps to objects by default. This gives UTC values.
        times = times.to_numpy(dtype=f"datetime64[{times.dtype.unit}]")
    array = as_array(times)
    if array.dtype.kind == "M":
        if np.isnat(array).any():
            raise ValueError("seed times must not contain NaT")
        unit, _ = np.datetime_data(array.dtype)
        unit = REPLACED_UNITS.get(unit, unit)
        tick_nanoseconds = int(np.timedelta64(1, unit) // np.timedelta64(1, "ns"))
        ticks = array.astype(f"datetime64[{unit}]").view(np.int64)
        return {"ticks": ticks.tobytes(), "tick_nanoseconds": tick_nanoseconds}
    if array.dtype.kind == "f":
        return {"floats": array.astype(np.float64).tobytes()}
    if array.dtype.kind not in "iu":
        raise TypeError(f"seed times must be numbers or datetime64 values, got {array.dtype}")
    if array.size and int(array.max()) > np.iinfo(np.int64).max:
        raise ValueError(f"seed time {array.max()} is outside the range of a 64-bit integer")
    return {"integers": array.astype(np.int64).tobytes()}
