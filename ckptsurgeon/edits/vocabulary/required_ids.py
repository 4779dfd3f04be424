"""The ids that a pick of the vocabulary must include, and the ids that it must not move."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from ckptsurgeon.contents.config.architecture import try_build_architecture
from ckptsurgeon.contents.json_limits import read_json_bytes
from ckptsurgeon.contents.tokenizer import CHAT_TEMPLATE_FILE, format_token
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits
from ckptsurgeon.edits.vocabulary.token_settings import TokenSettings
from ckptsurgeon.edits.vocabulary.tokenizer_edit import TokenizerEdit
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, translate_parse_errors
from ckptsurgeon.tensors.index_runs import split_into_runs
from ckptsurgeon.text import format_count


def find_missing_ids(
    tokenizer: TokenizerEdit, settings: TokenSettings, picked_ids: Collection[int]
) -> dict[str, set[int]]:
    """Return the ids that a vocabulary of `picked_ids` lacks, by the reason for which it needs them."""
    edits = tokenizer.edits
    absent_ids = set(range(edits.old_size)).difference(picked_ids)
    if not absent_ids:
        return {}
    files = tokenizer.files
    token_ids = files.token_ids

    def get_ids(tokens: Iterable[str]) -> set[int]:
        return {token_ids[token] for token in tokens if token in token_ids}

    with translate_parse_errors(files.label, "its tokenizer"):
        special_ids = get_ids(files.find_special_tokens(_read_chat_templates(edits)))
        special_ids.update(tokenizer.original.special_ids if tokenizer.original else ())
        special_ids.update(find_timestamp_block(edits))
        for setting in settings.settings:
            special_ids.update(setting.list_ids() if setting.is_required else ())
        merged_ids = {*picked_ids, *special_ids} - files.added_tokens.keys()
        merged_tokens = [token for token_id, token in files.model_tokens.items() if token_id in merged_ids]
        ids_by_reason = {
            "special token": special_ids,
            "byte token": get_ids(files.find_byte_tokens()),
            "intermediate BPE token": get_ids(files.build_merge_table().find_ancestors(merged_tokens)),
        }
    missing_ids = {}
    for reason, ids in ids_by_reason.items():
        if ids & absent_ids:
            missing_ids[reason] = ids & absent_ids
            absent_ids -= ids
    return missing_ids


def build_missing_ids_error(tokenizer: TokenizerEdit, ids_by_reason: Mapping[str, set[int]]) -> SurgeryError:
    tokens = tokenizer.files.tokens
    descriptions = []
    for reason, ids in ids_by_reason.items():
        example = format_token(tokens.get(min(ids), ""))
        descriptions.append(f"{format_count(len(ids), reason)} such as {example}")
    all_ids = sorted(token_id for ids in ids_by_reason.values() for token_id in ids)
    return SurgeryError(
        f"The edits remove rows that the tokenizer of {tokenizer.files.label} requires: {', '.join(descriptions)}.",
        format_index_ranges(all_ids),
        f"Add those ids to the indices, or pick config.vocab_size with {format_option('add_required')}.",
    )


def format_index_ranges(ids: Sequence[int]) -> str:
    """Format the ascending `ids` as `pick` accepts them: `0,2,5..9`."""
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in split_into_runs(np.array(ids)))


def _read_chat_templates(edits: RowEdits) -> str:
    openers = [opener for name, opener in edits.directory_files.items() if CHAT_TEMPLATE_FILE.fullmatch(name)]
    return "".join(read_json_bytes(opener()).decode(errors="replace") for opener in openers)


def find_timestamp_block(edits: RowEdits) -> range:
    """Return the ids that Whisper computes from one another: its control tokens, languages and timestamps."""
    config = edits.before.config or {}
    first_id = config.get("eos_token_id")
    if config.get("model_type") != "whisper" or not isinstance(first_id, int):
        return range(0)
    return range(first_id, edits.old_size)


def validate_fixed_ids(edits: RowEdits) -> None:
    """Raise if `edits` move an id whose value the model's computation depends on."""
    new_ids = edits.new_ids
    block = find_timestamp_block(edits)
    last_rows = (edits.source_rows or [])[: max(new_ids.values(), default=-1) + 1][-len(block) :]
    if block and last_rows != list(block):
        raise SurgeryError(
            f"Whisper derives the ids of languages and timestamps from the order of rows {block[0]}..{block[-1]}.",
            f"End the indices with {block[0]}..{block[-1]}.",
        )
    architecture = try_build_architecture(edits.before)
    for name, module in architecture.model.named_modules() if architecture else ():
        pad_id = getattr(module, "padding_idx", None)
        if "position" in name.rpartition(".")[2] and pad_id is not None and new_ids.get(pad_id) != pad_id:
            raise SurgeryError(
                f"The positions of {escape_control_characters(name)} start after the id of the padding token, "
                f"so the edits must not move row {pad_id}.",
                f"Start the indices with 0..{pad_id}.",
            )
