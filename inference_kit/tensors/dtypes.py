"""The dtype table: TensorFlow's code, numpy's type and the TensorProto field of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

type Array = npt.NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    code: int
    numpy: np.dtype[Any]  # as scripts receive it: float32 for bfloat16, object for string
    field: int  # the TensorProto field that holds the values in a response

    @cached_property
    def is_string(self) -> bool:
        return self.name == "string"

    @cached_property
    def is_supported(self) -> bool:
        return self.field != 0


DTYPES = {
    name: DType(name, code, np.dtype(numpy), field)
    for name, code, numpy, field in [
        ("float16", 19, "float16", 13),
        ("bfloat16", 14, "float32", 13),
        ("float32", 1, "float32", 5),
        ("float64", 2, "float64", 6),
        ("complex64", 8, "complex64", 9),
        ("complex128", 18, "complex128", 12),
        ("int8", 6, "int8", 7),
        ("int16", 5, "int16", 7),
        ("int32", 3, "int32", 7),
        ("int64", 9, "int64", 10),
        ("uint8", 4, "uint8", 7),
        ("uint16", 17, "uint16", 7),
        ("uint32", 22, "uint32", 16),
        ("uint64", 23, "uint64", 17),
        ("qint8", 11, "int8", 7),
        ("quint8", 12, "uint8", 7),
        ("qint16", 15, "int16", 7),
        ("quint16", 16, "uint16", 7),
        ("qint32", 13, "int32", 7),
        ("bool", 10, "bool", 11),
        ("string", 7, "object", 8),
        ("resource", 20, "void", 0),
        ("variant", 21, "void", 0),
    ]
}
STRING = DTYPES["string"]
BFLOAT16 = DTYPES["bfloat16"]
_BY_CODE = {dtype.code: dtype for dtype in DTYPES.values()}


def get_dtype_by_code(code: int) -> DType:
    # TF1 graphs add 100 to the code of a reference type.
    return _BY_CODE.get(code % 100) or DType(f"dtype {code}", code, np.dtype("void"), 0)
