"""One table of element types, with their names in torch, safetensors and NumPy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ckptsurgeon.errors import SurgeryError

DTypeKind = Literal["float", "complex", "int", "bool", "opaque"]


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # its name in torch
    bits: int
    kind: DTypeKind  # opaque types are copied as bytes, never computed on
    code: str | None = None  # its name in safetensors
    storage: str | None = None  # the name of its storage class in a torch file; None for newer types

    @cached_property
    def itemsize(self) -> int:
        """Bytes per element. Types narrower than a byte are copied as whole bytes."""
        return max(1, self.bits // 8)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind == "opaque":
            return self.copy_dtype
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @cached_property
    def copy_dtype(self) -> np.dtype[Any]:
        """A built-in NumPy type of the same width, for copying: NumPy copies it faster than the types of ml_dtypes."""
        return np.dtype(f"u{self.itemsize}" if self.itemsize <= 8 else "c16")

    @cached_property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.kind == "bool":
            return 0, 1
        if self.kind == "int":
            return np.iinfo(self.numpy).min, np.iinfo(self.numpy).max
        limits = ml_dtypes.finfo(self.numpy)
        return float(limits.min), float(limits.max)

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "complex")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_dtype, (self.name,)  # dtypes are compared by identity, so a copy must be the same object


def _get_dtype(name: str) -> DType:
    return DTYPES_BY_NAME[name]


_ALL_DTYPES = (
    DType("float64", 64, "float", "F64", "DoubleStorage"),
    DType("float32", 32, "float", "F32", "FloatStorage"),
    DType("float16", 16, "float", "F16", "HalfStorage"),
    DType("bfloat16", 16, "float", "BF16", "BFloat16Storage"),
    DType("float8_e4m3fn", 8, "float", "F8_E4M3"),
    DType("float8_e5m2", 8, "float", "F8_E5M2"),
    DType("float8_e4m3fnuz", 8, "float", "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 8, "float", "F8_E5M2FNUZ"),
    DType("complex128", 128, "complex", None, "ComplexDoubleStorage"),
    DType("complex64", 64, "complex", "C64", "ComplexFloatStorage"),
    DType("int64", 64, "int", "I64", "LongStorage"),
    DType("int32", 32, "int", "I32", "IntStorage"),
    DType("int16", 16, "int", "I16", "ShortStorage"),
    DType("int8", 8, "int", "I8", "CharStorage"),
    DType("uint64", 64, "int", "U64"),
    DType("uint32", 32, "int", "U32"),
    DType("uint16", 16, "int", "U16"),
    DType("uint8", 8, "int", "U8", "ByteStorage"),
    DType("bool", 8, "bool", "BOOL", "BoolStorage"),
    DType("complex32", 32, "opaque"),
    DType("float8_e8m0fnu", 8, "opaque", "F8_E8M0"),  # block scales: unsigned powers of two, without a zero
    DType("float4_e2m1fn_x2", 8, "opaque", "F4"),
    DType("float4_e2m1fn", 4, "opaque", "F4"),
    DType("float6_e2m3fn", 6, "opaque", "F6_E2M3"),
    DType("float6_e3m2fn", 6, "opaque", "F6_E3M2"),
    DType("qint8", 8, "opaque", None, "QInt8Storage"),
    DType("qint32", 32, "opaque", None, "QInt32Storage"),
    DType("quint8", 8, "opaque", None, "QUInt8Storage"),
    DType("quint4x2", 8, "opaque", None, "QUInt4x2Storage"),
    DType("quint2x4", 8, "opaque", None, "QUInt2x4Storage"),
    DType("bits16", 16, "opaque"),
    *(DType(name, 8, "opaque") for name in ("bits8", "bits1x8", "bits2x4", "bits4x2")),
)
DTYPES_BY_NAME = {dtype.name: dtype for dtype in _ALL_DTYPES}
DTYPES_BY_CODE = {dtype.code: dtype for dtype in _ALL_DTYPES if dtype.code}
DTYPES_BY_STORAGE = {dtype.storage: dtype for dtype in _ALL_DTYPES if dtype.storage}
UINT8 = DTYPES_BY_NAME["uint8"]
FLOAT32 = DTYPES_BY_NAME["float32"]
FLOAT64 = DTYPES_BY_NAME["float64"]
COMPLEX128 = DTYPES_BY_NAME["complex128"]

_ACCEPTED_NAMES = {
    **DTYPES_BY_NAME,
    **{code.lower(): dtype for code, dtype in DTYPES_BY_CODE.items()},
    **{code.lower().replace("f", "fp", 1): dtype for code, dtype in DTYPES_BY_CODE.items() if code.startswith("F")},
    "half": DTYPES_BY_NAME["float16"],
    "float": FLOAT32,
    "double": FLOAT64,
}


def parse_float_dtype(dtype_name: object) -> DType:
    """Parse a floating-point dtype such as `"BF16"`, `"bfloat16"`, `"torch.bfloat16"` or `torch.bfloat16`."""
    dtype = _ACCEPTED_NAMES.get(str(dtype_name).strip().lower().removeprefix("torch."))
    if dtype is None or dtype.kind != "float":
        raise SurgeryError(
            f"{str(dtype_name)!r} is not a floating-point dtype.",
            "Use fp64, fp32, fp16, bf16, fp8_e4m3, fp8_e5m2, fp8_e4m3fnuz or fp8_e5m2fnuz.",
        )
    return dtype
