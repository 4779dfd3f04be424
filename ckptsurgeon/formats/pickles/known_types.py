"""Decoding the pickled objects whose layout is known: bytes, sizes, dtypes, NumPy arrays and special torch tensors."""

import re
from typing import Any

import numpy as np

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import DISTRIBUTED_KIND
from ckptsurgeon.contents.pickle_nodes import Global, Instance, TensorNode, describe_node
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, DType
from ckptsurgeon.tensors.lazy import Shape

REBUILD_PARAMETER = Global("torch._utils", "_rebuild_parameter")
_SPECIAL_REBUILD_FUNCTIONS = {  # the kind of tensor that each builds, and the index of its shape argument
    "_rebuild_qtensor": ("quantized", 2),
    "_rebuild_sparse_tensor": ("sparse", None),
    "_rebuild_sparse_csr_tensor": ("sparse", None),
    "_rebuild_nested_tensor": ("nested", None),
    "_rebuild_meta_tensor_no_storage": ("meta", 1),
    "_rebuild_wrapper_subclass": ("subclass", 2),
}


def as_bytes(node: Any) -> bytes:
    """Decode the bytes `node`. Protocol 2 has no opcode for bytes, and stores them as a call to `_codecs.encode`."""
    if isinstance(node, bytes):
        return node
    if isinstance(node, str):
        return node.encode("utf-8", "surrogateescape")
    if node.class_name == "_codecs.encode":
        return str.encode(node.args[0], "latin-1")
    if node.class_name.endswith((".bytes", ".bytearray")):
        return as_bytes(node.args[0]) if node.args else b""
    raise ValueError(f"an instance of {node.class_name} where bytes were expected")


def build_bytes_node(content: bytes, protocol: int) -> Any:
    """Return the node that stores `content` in the pickle `protocol`. This is the inverse of `as_bytes`."""
    if protocol > 2:
        return content
    return Instance("REDUCE", Global("_codecs", "encode"), (content.decode("latin-1"), "latin1"))


def as_size(node: Any) -> int:
    if type(node) is not int or not 0 <= node < 1 << 63:
        raise ValueError(f"the size {describe_node(node)}, where an integer in range(2**63) was expected")
    return node


def as_shape(node: Any) -> Shape:
    if type(node) is not tuple:
        node = tuple(node.args[0] if isinstance(node, Instance) and node.class_name == "torch.Size" else node)
    if len(node) > limits.MAX_DIMENSIONS:
        raise ValueError(f"a tensor of {len(node)} dimensions, where at most {limits.MAX_DIMENSIONS} were expected")
    product = 1
    for size in node:
        product *= as_size(size) or 1
    # Only empty tensors need this check. Others of that size exceed their storage or a limit, and are rejected then.
    if product >= 1 << 59 and 0 in node:
        raise ValueError(f"the shape {describe_node(node)}, whose strides would overflow")
    return node  # type: ignore[no-any-return]


def as_dtype(node: Any) -> DType:
    if (
        not isinstance(node, Global)
        or node.module != "torch"
        or node.name not in DTYPES_BY_NAME
        or DTYPES_BY_NAME[node.name].bits < 8
    ):
        raise ValueError(f"the unknown dtype {describe_node(node)}")
    return DTYPES_BY_NAME[node.name]


def is_numpy_node(node: Any) -> bool:
    return isinstance(node, Instance) and bool(
        re.fullmatch(r"numpy\.[\w.]*\.(scalar|_reconstruct|_frombuffer)", node.class_name)
    )


def as_array(node: Instance) -> Array:
    """Return a writable copy of the pickled NumPy array or scalar `node`."""
    return view_array(node).copy(order="K")


def view_array(node: Instance) -> Array:
    """Return `node` as a read-only array. It is built from the bytes, since NumPy's unpickling trusts its input."""
    order = "C"
    axis_order = None
    if node.constructor.name == "scalar":
        dtype, content = node.args
        shape = ()
    elif node.constructor.name == "_frombuffer":
        content, dtype, shape, order = node.args[:4]
        axis_order = node.args[4] if order == "K" else None
    else:
        _, shape, dtype, is_fortran_order, content = node.state
        order = "F" if is_fortran_order else "C"
    if not re.fullmatch(r"[biufcU][0-9]{1,4}", dtype.args[0]) or dtype.state[1] not in ("<", ">", "|", "="):
        raise ValueError(f"a NumPy array of dtype {dtype.args[0]!r}, expected a numeric or string dtype")
    flat = np.frombuffer(as_bytes(content), dtype.state[1] + dtype.args[0])
    native = flat.astype(flat.dtype.newbyteorder("="), copy=False)
    array = native.reshape(as_shape(shape), order="F" if order == "F" else "C")
    return array if axis_order is None else array.transpose(axis_order)


def describe_special_tensor(node: Any) -> tuple[str, Shape | None] | None:
    """Return the kind and shape of `node` if it is a tensor that can be copied, but not read as plain elements.

    Returns None for any other node.
    """
    for _ in range(3):  # at most a Parameter that wraps a subclass that wraps the tensor
        if not isinstance(node, Instance) or not isinstance(node.constructor, Global):
            return None
        if not node.constructor.module.startswith("torch"):
            return None
        if node.constructor.name.startswith("_rebuild_parameter"):
            node = node.args[0]
        elif node.constructor.name.startswith("_rebuild_from_type"):
            node = Instance("REDUCE", node.args[0], node.args[2])
        elif node.constructor.name in _SPECIAL_REBUILD_FUNCTIONS:
            return _decode_special_rebuild_call(node)
    return None


def _decode_special_rebuild_call(node: Instance) -> tuple[str, Shape | None]:
    kind, shape_index = _SPECIAL_REBUILD_FUNCTIONS[node.constructor.name]
    if kind == "sparse":  # the shape is the first argument after the index and value tensors
        size = next((argument for argument in node.args[1][2:] if not isinstance(argument, TensorNode)), ())
        return kind, as_shape(size)
    if kind == "subclass" and getattr(node.args[0], "name", "") == "DTensor":
        kind = DISTRIBUTED_KIND
    return kind, None if shape_index is None else as_shape(node.args[shape_index])
