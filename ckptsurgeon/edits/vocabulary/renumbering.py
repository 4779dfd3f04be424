"""Updates each model's tokenizer and special token ids after edits that moved or removed its token rows."""

from collections.abc import Sequence
from itertools import count

from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.config.keys import is_token_id_key
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits, record_tokenizer_update
from ckptsurgeon.edits.vocabulary.token_settings import TokenSettings, propagate_to_generation_config
from ckptsurgeon.edits.vocabulary.token_tensors import find_input_embeddings
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step, translate_parse_errors
from ckptsurgeon.text import format_count
lazy from ckptsurgeon.edits.vocabulary.required_ids import build_missing_ids_error, find_missing_ids, validate_fixed_ids
lazy from ckptsurgeon.edits.vocabulary.tokenizer_edit import TokenizerEdit


def update_token_ids(index: Index, *, keep_config: bool = False) -> Index:
    """Return `index` with the token ids in all its files updated to the edited rows.

    With `keep_config`, a tokenizer or a setting that cannot be updated is left unchanged instead of raising.
    """
    for component in list_components(index):
        edits = RowEdits(index, component)
        if edits.source_rows is not None:
            settings = TokenSettings(edits)
            try:
                index = _renumber_tokenizer(index, edits, settings)
            except SurgeryError as error:
                if not keep_config:
                    raise
                problem = str(error).partition("\n")[0]
                index = index.with_report(Report(notes=[f"some token ids are not updated. {problem}"]))
            index = settings.apply_new_ids(index, edits.new_ids)
        index = propagate_to_generation_config(index, edits)
    return index


def _renumber_tokenizer(index: Index, edits: RowEdits, settings: TokenSettings) -> Index:
    """Return `index` with its tokenizer renumbered, if it has one. Raises if the model cannot use the edited rows."""
    if not edits.tokenizer_files:
        _validate_setting_rows(edits, settings)
        validate_fixed_ids(edits)
        return index
    edits.validate_equal_rows()
    tokenizer = TokenizerEdit(edits)
    old_ids = sorted(tokenizer.files.tokens)
    ids_with_rows = [token_id for token_id in old_ids if token_id < edits.old_size]
    new_ids = edits.new_ids
    if all(new_ids.get(token_id) == token_id for token_id in ids_with_rows):  # only spare rows were edited
        _validate_setting_rows(edits, settings)
        return index
    missing_ids = find_missing_ids(tokenizer, settings, new_ids)
    if missing_ids:
        raise build_missing_ids_error(tokenizer, missing_ids)
    validate_fixed_ids(edits)
    # A token that had no row, such as <mask> in some BARTs, still follows all others.
    last_id = max((new_ids.get(token_id, -1) for token_id in ids_with_rows), default=-1)
    new_ids = new_ids | dict(zip(old_ids[len(ids_with_rows) :], count(last_id + 1), strict=False))
    with translate_parse_errors(tokenizer.files.label, "its tokenizer"):
        tokenizer.files.renumber_tokens(new_ids)
    retained_count = sum(token_id in new_ids for token_id in old_ids)
    note = f"the tokenizer is renumbered, and retains {retained_count:,} of {format_count(len(old_ids), 'token')}"
    return tokenizer.apply_verified_edit(index, new_ids, {}).with_report(Report(notes=[note]))


def _validate_setting_rows(edits: RowEdits, settings: TokenSettings) -> None:
    """Raise if the edits removed the row of a special token that one of `settings` names."""
    for setting in settings.settings:
        with translate_parse_errors(edits.index.label, setting.name):
            ids = setting.list_ids() if setting.is_required else ()
        if any(0 <= token_id < edits.old_size and token_id not in edits.new_ids for token_id in ids):
            name = (find_input_embeddings(edits.before) or list(edits.dims))[0]
            raise SurgeryError(
                f"{escape_control_characters(setting.name)} is {setting.value}, "
                f"a row that {escape_control_characters(name)} no longer has.",
                f"Keep that row, or add {format_step('set', setting.name, 'ID')}.",
            )


def commit_assigned_token_ids(index: Index) -> Index:
    """Return `index` with a record that the token ids set in its config are current, so that a pick renumbers them."""
    keys = (key for change in index.changes if isinstance(change, ConfigSet) for key in change.keys)
    return record_tokenizer_update(update_token_ids(index)) if any(map(is_token_id_key, keys)) else index


def add_required_ids(index: Index, prefix: str, ids: Sequence[int]) -> tuple[Index, list[int]]:
    """Complete a pick of the vocabulary with the ids that its tokenizer requires.

    Args:
        index: The checkpoint before the pick.
        prefix: The prefix of the component whose vocabulary is picked.
        ids: The non-negative ids to pick. If they ascend, so does the result. Otherwise the new ids follow them.

    Returns:
        The checkpoint to pick from, and the ids to pick.
    """
    index = record_tokenizer_update(update_token_ids(index))
    edits = RowEdits(index, next(part for part in list_components(index) if part.prefix == prefix))
    tokenizer = TokenizerEdit(edits)
    missing_ids = sorted(set().union(*find_missing_ids(tokenizer, TokenSettings(edits), ids).values()))
    all_ids = [*ids, *missing_ids]
    note = f"the pick includes {format_count(len(missing_ids), 'further id')} that the tokenizer requires"
    return index.with_report(Report(notes=[note])), sorted(all_ids) if list(ids) == sorted(ids) else all_ids
