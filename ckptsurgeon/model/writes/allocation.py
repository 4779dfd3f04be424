"""Allocating memory for meta tensors and for the uninitialized tensors of lazy modules.

They remain the same Python objects, so ties and optimizers still refer to them.
"""

from itertools import chain
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.torch_bridge import is_distributed_tensor
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.tensors.lazy import Shape


def allocate_tensor(tensor: Any, shape: Shape, view: ModelView) -> None:
    with torch.inference_mode(False):
        if is_lazy(tensor):
            tensor.materialize(shape)
        if tensor.is_meta:
            device = tensor.device_mesh.device_type if is_distributed_tensor(tensor) else view.device
            torch_private.swap_memory(tensor, torch.empty_like(tensor, device=device))


def report_unallocated_tensors(view: ModelView, report: Report) -> None:
    """Add each unwritten meta tensor of `view` to `report.skipped`."""
    if view.are_tensors_disjoint(
        [*view.tensors.values(), *view.non_persistent.values()]
    ):  # this implies that each has memory
        return
    named_tensors = chain(view.tensors.items(), view.non_persistent.items())
    meta_names = [name for name, tensor in named_tensors if tensor.is_meta]
    if not meta_names:
        return
    written_names = set(report.written)
    for name in meta_names:
        if name not in written_names:
            report.skipped[name] = "not allocated: still on the meta device"
