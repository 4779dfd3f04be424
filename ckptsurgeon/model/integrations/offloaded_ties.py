"""Ties that offloading discards: `disk_offload` stores each name of a tie in its own file, and records no link."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations

import torch

from ckptsurgeon.devices.torch_bridge import fetch_subsample_bytes
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model.structure.view import ModelView


def validate_offloaded_ties(view: ModelView, written: Collection[str], *, is_reinit: bool) -> None:
    """Raise if writing the names in `written` would make two equal offloaded weights differ: they may be tied.

    A load that writes both is accepted: the model then computes the same outputs as the source.
    """
    written_ids = {id(offloaded) for name, offloaded in view.offloaded.items() if name in written}
    is_written = {name: id(offloaded) in written_ids for name, offloaded in view.offloaded.items()}
    if not written_ids or (all(is_written.values()) and not is_reinit):
        return
    for first, second in _find_pairs_with_equal_samples(view):
        written_count = is_written[first] + is_written[second]
        would_diverge = written_count == 1 or (written_count == 2 and is_reinit)
        if would_diverge and torch.equal(view.tensors[first], view.tensors[second]):
            first_label = escape_control_characters(first)
            second_label = escape_control_characters(second)
            raise SurgeryError(
                f"The offloaded tensors {first_label} and {second_label} have equal values, and this call would "
                "make them differ. accelerate does not record whether they were tied.",
                f"If they are tied, assign {first_label} to {second_label} again, and repeat the call. "
                "Otherwise, run the call before the model is offloaded.",
            )


def _find_pairs_with_equal_samples(view: ModelView) -> Iterator[tuple[str, str]]:
    """Yield the name pairs of offloaded matrices in `view` whose samples are equal and not constant.

    Known ties are omitted, and so are the tensors of transformers models, which declare all their ties.
    """
    transformers_prefixes = tuple(
        prefix for prefix, module in view.modules.items() if transformers_api.is_pretrained_model(module)
    )
    names_by_id: dict[int, str] = {}
    for name, offloaded in view.offloaded.items():
        if offloaded.proxy.ndim > 1 and not offloaded.proxy.is_meta and not name.startswith(transformers_prefixes):
            names_by_id.setdefault(id(offloaded), name)
    names_by_sample: dict[object, list[str]] = defaultdict(list)
    for name in names_by_id.values():
        tensor = view.tensors[name].detach()
        (sample,) = fetch_subsample_bytes([tensor])
        content = sample.tobytes()
        is_constant = content == content[: tensor.itemsize] * (len(content) // tensor.itemsize)
        if not is_constant:
            names_by_sample[tensor.shape, tensor.dtype, content].append(name)
    for names in names_by_sample.values():
        yield from combinations(names, 2)
