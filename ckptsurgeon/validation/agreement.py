"""Agreement: all inputs of `merge`, `average` and `copy` describe one model."""

from collections.abc import Iterator, Sequence

from ckptsurgeon.contents.changes import Change, ConfigSet
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.input_mismatch import InputMismatch
from ckptsurgeon.errors import escape_control_characters, format_option
from ckptsurgeon.validation.violation import PlannedOutput, Violation

_MAX_LISTED_DIFFERENCES = 8


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    if output and output.request.keep_config:
        return
    for change in index.changes:
        if not isinstance(change, InputMismatch):
            continue
        unresolved = [text for key, text in change.config_differences.items() if not _is_key_set(key, index.changes)]
        differences = [*unresolved, *change.other_differences]
        if not differences:
            continue
        listed = "; ".join(map(escape_control_characters, differences[:_MAX_LISTED_DIFFERENCES]))
        if len(differences) > _MAX_LISTED_DIFFERENCES:
            listed += f"; and {len(differences) - _MAX_LISTED_DIFFERENCES:,} more"
        advice = f"Pass checkpoints of the same model, or use the config of {change.destination_label} with "
        advice += f"{format_option('keep_config')}."
        if not change.other_differences and output and output.format.is_directory:
            advice += f" To write another config, use {format_option('config', 'FILE')}."
        yield Violation(f"{change.destination_label} and {change.source_label} are different models: {listed}.", advice)


def _is_key_set(key: str, changes: Sequence[Change]) -> bool:
    """Whether `changes` set the config `key`: directly, through its section, or by replacing the config."""
    set_keys = [change.keys for change in changes if isinstance(change, ConfigSet)]
    return any(not keys or any(f"{key}.".startswith(f"{set_key}.") for set_key in keys) for keys in set_keys)
