"""Updates the ties that a config declares, which would otherwise undo an edit that unties a tensor."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from ckptsurgeon.contents.config.architecture import Architecture, try_build_architecture
from ckptsurgeon.contents.config.mismatches import find_shape_mismatches
from ckptsurgeon.contents.config.updates import TIE_KEY, untie_embeddings
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.propagation.config.model_edit import ModelEdit


def propagate_ties(edit: ModelEdit, config: dict[str, Any], *, keep_config: bool) -> list[str]:
    """Stop `config` from tying an added tensor, such as a head copied from the embedding. Returns report notes."""
    if not edit.added_names or any(key.endswith(TIE_KEY) for key in edit.set_keys):
        return []
    tied = try_build_architecture(replace(edit.after, config=config))
    if tied is None:
        return []
    broken_ties = _find_broken_ties(edit, tied)
    if not broken_ties:
        return []
    untied_config = copy.deepcopy(config)
    untie_embeddings(untied_config)
    untied = try_build_architecture(replace(edit.after, config=untied_config))
    if untied is None or _find_broken_ties(edit, untied) == broken_ties:
        # This architecture does not honor the key. `from_pretrained` still leaves different values untied.
        if not keep_config:
            _validate_different_values(edit, tied.name, broken_ties)
        return []
    if not keep_config:
        _validate_no_missing_aliases(edit, tied, untied)
    config.update(untied_config)
    return [f"the config's {TIE_KEY} is now false, since {format_name_list(dict(broken_ties))} is a separate tensor"]


def _map_stored_names(edit: ModelEdit, architecture: Architecture) -> dict[str, str]:
    """Map each name in the model to the tensor that is loaded into it without a conversion."""
    loadings = (loading for loading in architecture.plan_loading(edit.after.shapes) if not loading.has_converter)
    return {
        target: loading.source_names[0]
        for loading in loadings
        for target in loading.infer_result_shapes(edit.after.shapes)
    }


def _find_broken_ties(edit: ModelEdit, architecture: Architecture) -> list[tuple[str, str]]:
    """Find the pairs of an added tensor and a different tensor that `architecture` would tie."""
    stored_names = _map_stored_names(edit, architecture)
    tensors = edit.after.tensors
    pairs = []
    for group in architecture.ties.groups:
        names = [stored_names[name] for name in group if name in stored_names]
        for name, other_name in product(names, names):
            if name in edit.added_names and tensors[name].identity is not tensors[other_name].identity:
                pairs.append((name, other_name))
    return pairs


def _validate_different_values(edit: ModelEdit, class_name: str, pairs: Sequence[tuple[str, str]]) -> None:
    tensors = edit.after.tensors
    for name, other_name in pairs:
        if has_same_bytes(tensors[name].data, tensors[other_name].data):
            raise SurgeryError(
                f"{class_name} would tie {escape_control_characters(name)} to {escape_control_characters(other_name)} "
                "again, since their values are equal and its config has no setting that disables the tie.",
                f"Change the values of one tensor, or pass {format_option('keep_config')}.",
            )


def _validate_no_missing_aliases(edit: ModelEdit, tied: Architecture, untied: Architecture) -> None:
    """Raise if `untied` requires names that the checkpoint omits as aliases. `TIE_KEY` controls all ties at once."""
    stored_names = _map_stored_names(edit, tied)
    sources_by_missing_name = {}
    for mismatch in find_shape_mismatches(edit.after, untied):
        aliases = [alias for alias in tied.ties.get(mismatch.name, ()) if alias in stored_names]
        if mismatch.actual is None and aliases:
            sources_by_missing_name[mismatch.name] = stored_names[aliases[0]]
    if sources_by_missing_name:
        steps = [
            format_step("duplicate", edit.prefix + source, edit.prefix + name)
            for name, source in sources_by_missing_name.items()
        ]
        raise SurgeryError(
            f"With {TIE_KEY} set to false, {untied.name} also requires {format_name_list(sources_by_missing_name)}.",
            f"Add {' and '.join(steps)}.",
        )
