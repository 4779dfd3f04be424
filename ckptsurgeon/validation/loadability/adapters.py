"""Loadability of a peft adapter, and of a model whose directory also contains an adapter."""

from collections.abc import Iterator

from ckptsurgeon.contents.changes import AdapterMerged
from ckptsurgeon.errors import escape_control_characters, format_option, format_step
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG, SAVED_PREFIX
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.propagation.config.adapter import get_module_ranks
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.validation.violation import Violation


def find_adapter_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation for the first name that `edit` introduced and that peft would ignore."""
    config = edit.after.config or {}
    modules = [*(config.get("modules_to_save") or ()), *get_module_ranks(edit.after)]
    for name, origins in edit.source_names.items():
        had_prefix = any(origin.startswith(SAVED_PREFIX) for origin in origins)
        if had_prefix and not name.startswith(SAVED_PREFIX):
            cause = f"its name lacks the required prefix {SAVED_PREFIX!r}"
        elif (
            name in edit.added_names
            and not parse_lora_factor_name(name)
            and not any(f"{module}." in name for module in modules)
        ):
            cause = "its module is neither a LoRA target nor listed in modules_to_save"
        else:
            continue
        yield Violation(
            f"peft would not load {escape_control_characters(name)} from {edit.after.label}: {cause}.",
            f"Write a single file, or use {format_option('keep_config')}.",
        )
        return


def find_stale_adapter_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation if `edit` changes names or shapes under an adapter that `from_pretrained` would apply."""
    index = edit.checkpoint
    has_adapter = index.directory is not None and edit.component.directory + ADAPTER_CONFIG in index.directory.files
    if has_adapter and not index.has_change(AdapterMerged) and edit.changes_tensors:
        yield Violation(
            f"{index.label} also contains an adapter ({ADAPTER_CONFIG}), which from_pretrained applies, "
            "and which may not match the edited names and shapes.",
            f"Merge it first with {format_step('merge-lora', index.label)}, "
            f"or pass {format_option('keep_config')} if it is still compatible.",
        )
