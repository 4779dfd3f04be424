"""All our uses of undocumented torch interfaces, which may change in any release."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
lazy from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ckptsurgeon.libraries.class_names import isinstance_by_name

# Modules

TENSOR_REGISTRIES = ("_parameters", "_buffers")
CHILD_REGISTRY = "_modules"
"""The attributes that store a module's own tensors and its children. An entry may be None."""

STATE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict", "get_extra_state")
"""A class that overrides one of these has custom saving or loading code."""

EXTRA_STATE = "_extra_state"
"""The key under which a state_dict stores the result of `get_extra_state`."""

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""The methods that the constructors of torch's layers call to initialise their parameters."""

WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
"""For each class of wrapper, the attribute that stores the wrapped module."""

_EMULATED_MODULES = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.nn.utils.",
    "torch.distributed.fsdp._fully_shard",
)

get_registries = itemgetter(*TENSOR_REGISTRIES, "_non_persistent_buffers_set", CHILD_REGISTRY, "_forward_pre_hooks")
"""Read the parameters, buffers, non-persistent names, children and forward pre-hooks of `vars(module)` in one call."""

get_state_hook_tables = itemgetter(
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)
"""Read the four dicts of save and load hooks from `vars(module)`."""


def get_own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_children(module: nn.Module) -> dict[str, Any]:
    """Return the children of `module` by name, including duplicates, which `named_children` omits."""
    return module._modules


def get_forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def transfer_module(module: Any, transfer: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Replace each parameter and buffer of `module` by `transfer(tensor)`, as `Module.to` does. Return `module`."""
    return module._apply(transfer)


def is_hook_dict_attribute(attribute: str) -> bool:
    return "_hooks" in attribute


def is_emulated_state_dict_function(function: Any) -> bool:
    """Whether `function` is a state-dict method or hook of torch's that our matching and writing emulate."""
    function = getattr(function, "hook", function)
    return str(getattr(function, "__module__", "")).startswith(_EMULATED_MODULES)


def is_defined_in_torch_nn(code: object) -> bool:
    """Whether `code`, a class or a method, is defined in `torch.nn.modules`."""
    return str(getattr(code, "__module__", "")).startswith("torch.nn.modules.")


def has_flattened_parameters(wrapper: Any) -> bool:
    return (
        isinstance_by_name(wrapper, "FullyShardedDataParallel") and wrapper.training_state.name != "SUMMON_FULL_PARAMS"
    )


# Versions of modules, by which load hooks upgrade old state_dicts


def get_module_version(module: nn.Module) -> dict[str, int]:
    """Return the entry of `module` in the result of `get_state_versions`."""
    return {"version": module._version}


def get_state_versions(state_dict: Any) -> dict[str, Any]:
    """Return the `_metadata` of `state_dict`, by module name. Empty for a plain dict."""
    return getattr(state_dict, "_metadata", None) or {}


def set_state_versions(state_dict: Any, versions: Mapping[str, Any]) -> None:
    state_dict._metadata = versions


# Computed weights

SPECTRAL_VECTORS = ("_u", "_v")
"""The buffers in which the spectral-norm parametrization keeps its left and right singular vectors."""


def get_pruned_attribute(hook: Any) -> str:
    return str(hook._tensor_name)


def is_weight_norm(parametrization: object) -> bool:
    return isinstance_by_name(parametrization, "_WeightNorm")


def is_spectral_norm(parametrization: object) -> bool:
    return isinstance_by_name(parametrization, "_SpectralNorm")


def reshape_for_spectral_norm(parametrization: Any, weight: torch.Tensor) -> torch.Tensor:
    """Reshape `weight` to the matrix whose largest singular value `parametrization` divides by."""
    matrix: torch.Tensor = parametrization._reshape_weight_to_matrix(weight)
    return matrix


# Tensors

RANDOM_FUNCTIONS = ("_standard_gamma", "_sample_dirichlet")
"""The private sampling functions that `torch.distributions` calls. Each takes a `generator`."""

rebuild_quantized = torch._utils._rebuild_qtensor


def get_version_counter(tensor: torch.Tensor) -> int | None:
    """Return autograd's count of in-place changes to `tensor`, or None if it is an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def create_storageless_tensor(cls: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Create a storage-less instance of the tensor subclass `cls`, which must define `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


def is_flattenable_subclass(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a subclass that can be flattened to plain tensors, as torchao's 8-bit state can."""
    return hasattr(tensor, "__tensor_flatten__")


def flatten_subclass(tensor: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Return the inner tensors of the subclass instance `tensor`, and a plain-data spec for `unflatten_subclass`."""
    names, context = tensor.__tensor_flatten__()
    spec = {
        "class": f"{type(tensor).__module__}.{type(tensor).__name__}",
        "parts": list(names),
        "context": context,
        "shape": tuple(tensor.shape),
    }
    return {name: getattr(tensor, name) for name in names}, spec


def find_flattened_class(spec: Mapping[str, Any]) -> Any:
    """Return the tensor subclass that `spec` names, or None if it is not imported: data must not cause imports."""
    module_name, _, class_name = str(spec["class"]).rpartition(".")
    cls = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
    return cls if isinstance(cls, type) and issubclass(cls, torch.Tensor) else None


def unflatten_subclass(parts: Mapping[str, torch.Tensor], spec: Mapping[str, Any]) -> Any:
    """Rebuild a tensor subclass instance from the `parts` and `spec` that `flatten_subclass` returned."""
    strides = torch.empty(spec["shape"], device="meta").stride()
    return find_flattened_class(spec).__tensor_unflatten__(parts, spec["context"], spec["shape"], strides)


def swap_memory(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Swap the memory of `other` into `tensor`, preserving the identity of the Python object.

    `torch.utils.swap_tensors` rejects a tensor that has a weak reference, as an RNN's weights have.
    """
    other = nn.Parameter(other, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else other
    for attribute in getattr(type(tensor), "__slots__", ()):  # a DTensor stores its shard in these
        setattr(tensor, attribute, getattr(other, attribute))
    torch._C._swap_tensor_impl(tensor, other)


def to_untyped_storage(storage: Any) -> torch.UntypedStorage:
    """Return `storage` as an untyped storage, without the deprecation warning of `TypedStorage.untyped`."""
    untyped: torch.UntypedStorage = storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage
    return untyped


def to_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


# Distributed


def get_local_shard(dtensor: Any) -> torch.Tensor:
    """Return this rank's shard of `dtensor`. Unlike `to_local`, it bypasses autograd."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def get_shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Return the offsets of this rank's shard of `dtensor` in the global tensor."""
    return tuple(compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)[1])


def has_single_block_shards(dtensor: Any) -> bool:
    """Whether each rank's shard of `dtensor` is a single block of the global tensor.

    FSDP2 marks a dimension as strided if tensor parallelism also shards it. The combination is still a single block.
    """
    placements = dtensor.placements
    mesh_shape = dtensor.device_mesh.shape
    for index, placement in enumerate(placements):
        if isinstance_by_name(placement, "_StridedShard"):
            later_axes = zip(placements[index + 1 :], mesh_shape[index + 1 :], strict=True)
            shard_counts = (size for later, size in later_axes if getattr(later, "dim", None) == placement.dim)
            if placement.split_factor != math.prod(shard_counts):
                return False
        elif type(placement).__name__ not in ("Shard", "Replicate"):
            return False
    return True


def get_rendezvous_store() -> Any:
    """Return the key-value store with which the default process group was initialised."""
    return torch.distributed.distributed_c10d._get_default_store()


# Threads


@cache
def _load_thread_setters() -> tuple[Any, Any]:
    library = ctypes.PyDLL(torch._C.__file__)  # unlike CDLL, it does not release the GIL for these short calls
    return getattr(library, "MKL_Set_Num_Threads_Local", None), getattr(library, "omp_set_num_threads", None)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Make the calling thread's torch calls use one core.

    Our worker threads then start no OpenMP teams, and LAPACK's rounding is independent of the core count.
    `torch.set_num_threads` would also affect other threads. MKL and OpenMP each have a thread-local setting, which
    torch's library exports. With a build that has neither, this has no effect.
    """
    threads = torch.get_num_threads()  # must be first: on a new thread, it initialises torch's thread settings
    set_mkl_threads, set_openmp_threads = _load_thread_setters()
    mkl_threads = set_mkl_threads(1) if set_mkl_threads else 0
    try:
        if set_openmp_threads:
            set_openmp_threads(1)
        yield
    finally:
        if set_openmp_threads:
            set_openmp_threads(threads)
        if set_mkl_threads:
            set_mkl_threads(mkl_threads)


# Recording operations


@contextmanager
def record_operations() -> Iterator[list[tuple[Any, list[Any]]]]:
    """Record the operations that this thread runs, including on the meta device, each with its flattened arguments."""
    operations = []

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            operations.append((func, tree_leaves((args, kwargs))))
            return func(*args, **kwargs or {})

    with OperationRecorder():  # type: ignore[no-untyped-call]
        yield operations


def is_random_operation(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags
