"""Adapts a source tensor to a destination of another shape, for the `on_mismatch` policies.

Each policy returns the adapted tensor and a note for the report, or raises `PolicyNotApplicableError`.
`position_tables` has the part of "interpolate" that resizes position tables.
"""

lazy import torch
lazy from torch.nn import functional

from ckptsurgeon.edits.value_transfer.options import ShapeAdapter
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.numerics.reductions import sum_along_dim
from ckptsurgeon.tensors.blocks import BlockTensor, LocalShard
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.dtypes import FLOAT32, FLOAT64
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.index_select import IndexSelectTensor
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor, Shape
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
from ckptsurgeon.tensors.staging import TemporaryFile
lazy from ckptsurgeon.devices.torch_bridge import TorchTensor, is_dense_tensor, to_array, to_torch_dtype
lazy from ckptsurgeon.devices.write_executor import materialize_tensor

MAX_IMAGE_CHANNELS = 4
_RGB_CHANNELS = 3
_SPACE_TO_DEPTH_PIXELS = 16  # TResNet's stem stacks the channels of 4x4 pixels


class PolicyNotApplicableError(Exception):
    """The policy does not apply to these shapes; the message is the reason."""


def copy_overlap(source: LazyTensor, destination: LazyTensor, name: str) -> tuple[LazyTensor, str]:
    """Return `destination` with the leading block that both shapes share copied from `source`."""
    if len(source.shape) != len(destination.shape):
        raise PolicyNotApplicableError(
            f"the source has {len(source.shape)} dimensions, but the destination has {len(destination.shape)}"
        )
    if destination.dtype.bits < 8 or source.dtype.bits < 8:
        raise PolicyNotApplicableError(
            f"it requires elements of at least 8 bits, but the dtypes are {source.dtype} and {destination.dtype}"
        )
    offsets = (0,) * len(source.shape)
    common_shape = tuple(map(min, source.shape, destination.shape, strict=True))
    blocks = [] if common_shape == destination.shape else [(offsets, destination)]
    blocks.append((offsets, cast_lazy_tensor(source.slice_block(offsets, common_shape), destination.dtype, name)))
    note = f"the leading {common_shape} of {source.shape} is copied"
    return BlockTensor(destination.dtype, destination.shape, blocks), note


def adapt_input_channels(source: LazyTensor, destination: LazyTensor, name: str) -> tuple[LazyTensor, str]:
    """Adapt a convolution's input channels as timm does: sum them into one, or else repeat them and rescale.

    The rescaling preserves the layer's overall gain. A space-to-depth stem is adapted pixel by pixel.
    """
    is_convolution = len(source.shape) == len(destination.shape) >= 3
    if not is_convolution or with_size(source.shape, 1, 0) != with_size(destination.shape, 1, 0):
        raise PolicyNotApplicableError("it is not a convolution that differs only in its input channels")
    output_count, old_count, *kernel_size = source.shape
    new_count = destination.shape[1]
    if not old_count:
        raise PolicyNotApplicableError("the source has 0 input channels")
    weight = upcast_float(source, name)
    note = f"{old_count} input channels are adapted to {new_count}"
    if old_count != _RGB_CHANNELS * _SPACE_TO_DEPTH_PIXELS or new_count % _SPACE_TO_DEPTH_PIXELS:
        return _resize_channels(weight, new_count), note
    pixel_kernels = weight.slice_flat(0, (output_count * _SPACE_TO_DEPTH_PIXELS, _RGB_CHANNELS, *kernel_size))
    adapted = _resize_channels(pixel_kernels, new_count // _SPACE_TO_DEPTH_PIXELS)
    return adapted.slice_flat(0, destination.shape), f"{note}, as the 4x4 RGB pixels of a space-to-depth stem"


def _resize_channels(weight: LazyTensor, new_count: int) -> LazyTensor:
    if new_count == 1:
        return sum_along_dim(weight, 1, weight.dtype)
    old_count = weight.shape[1]
    repeat_count, remainder = divmod(new_count, old_count)
    repeated = IndexSelectTensor(weight, 1, [range(old_count)] * repeat_count + [range(remainder)])
    return ElementwiseTensor(weight.dtype, [repeated], lambda chunk: chunk * (old_count / new_count))


def transpose_matrix(source: LazyTensor, destination: LazyTensor, name: str) -> tuple[LazyTensor, str]:
    if len(source.shape) != 2 or source.shape[::-1] != destination.shape:
        raise PolicyNotApplicableError("it is not a matrix whose two sizes are swapped")
    if source.dtype.bits < 8:
        raise PolicyNotApplicableError(f"it requires elements of at least 8 bits, but the dtype is {source.dtype}")
    return permute_lazy_tensor(source, (1, 0)), "transposed"


def inflate_kernel(source: LazyTensor, destination: LazyTensor, name: str) -> tuple[LazyTensor, str]:
    """Repeat a 2-D kernel over time and divide it by the depth, so that a static video gives its frame's response."""
    is_kernel = name.endswith(("weight", "kernel"))
    if not is_kernel or len(source.shape) != 4 or source.shape != destination.shape[:2] + destination.shape[3:]:
        raise PolicyNotApplicableError("it is not a 2-D convolution's weight that lacks only the depth of the 3-D one")
    depth = destination.shape[2]
    frame = upcast_float(source, name).slice_flat(0, with_size(destination.shape, 2, 1))
    repeated = IndexSelectTensor(frame, 2, [range(1)] * depth)
    return ElementwiseTensor(frame.dtype, [repeated], lambda chunk: chunk / depth), f"inflated to a depth of {depth}"


def differs_in_kernel_size(source_shape: Shape, destination_shape: Shape) -> bool:
    """Whether both shapes are those of 2-D convolutions with the same channels. A position table has one filter."""
    is_convolution = len(source_shape) == len(destination_shape) == 4 and source_shape[0] > 1
    return is_convolution and source_shape[:2] == destination_shape[:2]


def resample_patch_kernel(source: LazyTensor, destination: LazyTensor, name: str) -> tuple[LazyTensor, str]:
    """Resize a patch embedding's kernel as FlexiViT does, so that a resized patch gives the original's response.

    With R as the matrix that resizes a flattened patch, the new kernel is the old one times the pseudoinverse of R.
    R is the Kronecker product of one matrix for each axis, and so is its pseudoinverse.
    """
    kernel = upcast_float(source, name)
    old_height, old_width = source.shape[2:]
    new_height, new_width = destination.shape[2:]

    def compute_kernel() -> Array:
        tensor = materialize_tensor(kernel)
        row_matrix = _compute_inverse_resize_matrix(old_height, new_height).to(tensor.dtype)
        column_matrix = _compute_inverse_resize_matrix(old_width, new_width).to(tensor.dtype)
        return to_array(row_matrix.T @ tensor @ column_matrix)

    note = f"the patch kernel is resampled from {old_height}x{old_width} to {new_height}x{new_width}"
    return FullyComputedTensor(kernel.dtype, destination.shape, [kernel], compute_kernel), note


def _compute_inverse_resize_matrix(old_size: int, new_size: int) -> torch.Tensor:
    """Return the `(old_size, new_size)` pseudoinverse of an antialiased bicubic resize along one axis."""
    basis = torch.eye(old_size, dtype=torch.float64, device="cpu")[None, None]
    resize_matrix = functional.interpolate(basis, (new_size, old_size), mode="bicubic", antialias=True)[0, 0]
    inverse: torch.Tensor = torch.linalg.pinv(resize_matrix)
    return inverse


def call_shape_adapter(
    adapter: ShapeAdapter, source: LazyTensor, destination: LazyTensor, name: str, file: TemporaryFile
) -> tuple[LazyTensor, str]:
    """Call the user's `adapter` on CPU copies of both tensors, and append its result to `file` to bound memory.

    It runs now, so that an error precedes every write. A destination without all its values is passed as a meta tensor.
    """
    label = escape_control_characters(name)
    is_meta = destination.tensor is not None and destination.tensor.is_meta
    validate_readable([source])
    with torch.inference_mode(False), torch.no_grad():
        source_tensor = materialize_tensor(source)
        if is_meta or isinstance(destination, LocalShard):
            current = torch.empty(destination.shape, dtype=to_torch_dtype(destination.dtype), device="meta")
        else:
            validate_readable([destination])
            current = materialize_tensor(destination)
        try:
            result: object = adapter(source_tensor, current)
        except Exception as error:
            raise SurgeryError(f"The on_mismatch function failed on {label}: {error!r}") from error
    if not isinstance(result, torch.Tensor) or not is_dense_tensor(result):
        raise PolicyNotApplicableError(f"it returned {type(result).__name__}, not a dense tensor")
    if result.shape != destination.shape:
        raise PolicyNotApplicableError(f"it returned the shape {tuple(result.shape)}")
    if result.is_meta:
        raise PolicyNotApplicableError(
            "it returned a meta tensor (the current tensor is one if the model is sharded or on the meta device)"
        )
    with translate_os_errors(f"store the result for {label} in a temporary file"):
        return file.append(TorchTensor(result.detach())), f"adapted from {source.shape} by the on_mismatch function"


def upcast_float(source: LazyTensor, name: str) -> LazyTensor:
    """Return `source` as float32, or unchanged if it is float64."""
    if source.dtype.kind != "float":
        raise PolicyNotApplicableError(f"its dtype is {source.dtype}, not a floating-point dtype")
    return cast_lazy_tensor(source, FLOAT64 if source.dtype is FLOAT64 else FLOAT32, name)
