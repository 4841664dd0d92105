"""Names for torch's and NumPy's dtypes, in the manifest and in safetensors headers."""

from typing import Any

import numpy as np
import torch

from ...errors import UnsupportedStateError

Dtype = torch.dtype | np.dtype[Any]

TORCH_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_TORCH = {name: dtype for dtype, name in TORCH_NAMES.items()}

_SHARED_CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "complex64": "C64",
}
# The dtypes that safetensors knows. Any other is stored as bytes, in one more dimension.
CODES: dict[Dtype, str] = {
    **{_TORCH[name]: code for name, code in _SHARED_CODES.items()},
    **{np.dtype(name): code for name, code in _SHARED_CODES.items()},
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


def torch_dtype(name: str) -> torch.dtype:
    return _TORCH[name]


def describe_numpy(dtype: np.dtype[Any]) -> Any:
    """A msgpack value from which `numpy_dtype` builds an equal dtype."""
    if dtype.subdtype:
        return ["array", describe_numpy(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.names is not None:
        fields: Any = dtype.fields  # name -> (dtype, offset) or (dtype, offset, title)
        rows = [[name, describe_numpy(fields[name][0]), *fields[name][1:]] for name in dtype.names]
        return ["record", rows, dtype.itemsize, dtype.isalignedstruct]
    if dtype.kind not in "biufcmMSUVO" or np.dtype(dtype.str) != dtype:
        raise UnsupportedStateError(f"the NumPy dtype {dtype} has no portable description")
    return dtype.str


def numpy_dtype(description: Any) -> np.dtype[Any]:
    match description:
        case str():
            return np.dtype(description)
        case ["array", base, shape]:
            return np.dtype((numpy_dtype(base), tuple(shape)))
        case ["record", rows, itemsize, aligned]:
            layout: Any = {
                "names": [row[0] for row in rows],
                "formats": [numpy_dtype(row[1]) for row in rows],
                "offsets": [row[2] for row in rows],
                "titles": [row[3] if row[3:] else None for row in rows],
                "itemsize": itemsize,
            }
            dtype: np.dtype[Any] = np.dtype(layout, align=aligned)
            return dtype
    raise ValueError("not a NumPy dtype")


def data_dtype(description: Any) -> np.dtype[Any]:
    """A dtype that stored bytes may be read as: never one that would take them for pointers."""
    dtype = numpy_dtype(description)
    if dtype.hasobject or dtype.subdtype:
        raise ValueError(f"no data has the dtype {dtype}")
    return dtype
