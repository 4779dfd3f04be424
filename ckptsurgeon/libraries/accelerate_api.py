"""Access to the weights that accelerate offloads. Their modules contain meta tensors between forward passes."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptsurgeon.libraries.class_names import isinstance_by_name

HOOK = "_hf_hook"
"""The attribute of a module that stores its hook."""


class OffloadEntry(NamedTuple):
    """The entry of a weights map from which a hook fetches one tensor."""

    weights: Any
    key: str

    @property
    def memory(self) -> Any:
        """The in-memory tensors, by key. A tensor stored here takes precedence over the one on disk."""
        return self.weights.state_dict if isinstance_by_name(self.weights, "OffloadedWeightsLoader") else self.weights

    @property
    def directory(self) -> str | None:
        """The offload directory that the user passed to accelerate."""
        return getattr(self.weights, "save_folder", None)

    @property
    def disk_location(self) -> tuple[str, str | None]:
        """`(path, tensor name)` for a safetensors file, or `(path, None)` for a file of raw elements."""
        entry = self.weights.index[self.key]
        if entry.get("safetensors_file"):
            return os.fspath(entry["safetensors_file"]), entry.get("weight_name", self.key)
        return os.path.join(self.weights.save_folder, f"{self.key}.dat"), None

    @property
    def dtype_on_disk(self) -> str:
        return str(self.weights.index[self.key]["dtype"])


def iter_offload_entries(module: Any) -> Iterator[tuple[str, OffloadEntry]]:
    """Yield the local name and the entry of each tensor that the hooks of `module` fetch for a forward pass."""
    from accelerate.utils import named_module_tensors

    for hook in _flatten_hooks(vars(module)[HOOK]):
        if not getattr(hook, "offload", False):
            continue
        weights: Mapping[str, Any] = hook.weights_map
        prefix = ""
        while isinstance_by_name(weights, "PrefixedDataset"):
            prefix = weights.prefix + prefix  # type: ignore[attr-defined]
            weights = weights.dataset  # type: ignore[attr-defined]
        tensors = named_module_tensors(module, hook.offload_buffers, hook.place_submodules, remove_non_persistent=True)
        for name, _ in tensors:
            yield name, OffloadEntry(weights, prefix + name)


def _flatten_hooks(hook: Any) -> list[Any]:
    if not isinstance_by_name(hook, "SequentialHook"):
        return [hook]
    return [leaf for child in hook.hooks for leaf in _flatten_hooks(child)]


def has_offload_hook(module: Any) -> bool:
    """Whether `module` has an accelerate hook that offloads. Diffusers stores its own hooks in the same attribute."""
    return any(
        isinstance_by_name(hook, "AlignDevicesHook") and hook.offload for hook in _flatten_hooks(vars(module).get(HOOK))
    )
