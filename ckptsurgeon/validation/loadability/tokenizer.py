"""Validates that each token id of a model's tokenizer has a row in the model's embedding and head."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptsurgeon.contents.config.keys import flatten_settings
from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tokenizer import has_readable_vocabulary, read_token_ids
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits, find_adapter_tokenizer
from ckptsurgeon.edits.vocabulary.token_tensors import find_input_embeddings
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, format_step
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.text import format_count, truncate_middle
from ckptsurgeon.validation.violation import Violation

type FileOpeners = Mapping[str, FileOpener]


def find_ids_without_rows(model: Index, files: FileOpeners, directory: str) -> list[str]:
    """Describe the token ids of the tokenizer in `directory` that exceed the embedding rows of `model`."""
    try:
        token_ids = read_token_ids(files, directory)
    except SurgeryError as error:
        return [str(error).partition("\n")[0]]
    max_id = max(token_ids.values(), default=-1)
    # The config's sizes are compared with the tensors elsewhere. Using them first avoids building the model.
    declared_sizes = _get_vocabulary_sizes(model)
    if max_id < max(declared_sizes, default=0):
        return []
    embeddings = find_input_embeddings(model)
    row_count = max((model.shapes[name][0] for name in embeddings), default=None)
    if row_count is None or max_id < row_count:
        return []
    tokens = [token for token, token_id in token_ids.items() if token_id >= row_count]
    return [
        f"the tokenizer has ids up to {max_id}, but {escape_control_characters(embeddings[0])} has {row_count} rows "
        f"({format_count(len(tokens), 'token')} without a row, "
        f"first {escape_control_characters(truncate_middle(tokens[0], 40))})"
    ]


def find_tokenizer_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation if, after `edit`, the output's tokenizer has ids without a row."""
    old_size, new_size = (max(_get_vocabulary_sizes(model), default=0) for model in (edit.before, edit.after))
    if new_size >= old_size and find_adapter_tokenizer(edit.checkpoint) is None:
        return
    rows = RowEdits(edit.checkpoint, edit.component)
    directory = edit.component.directory
    id_count = _count_token_ids(rows.tokenizer_files)
    if not id_count or id_count <= new_size:
        return
    problems = find_ids_without_rows(edit.after, rows.directory_files, directory)
    opened_files = edit.checkpoint.original.directory.files if edit.checkpoint.original.directory else {}
    if not problems or find_ids_without_rows(edit.before, opened_files, directory):
        return
    resize_step = format_step("resize", suggest_selector(rows.dims, edit.checkpoint.entries), id_count)
    yield Violation(
        f"After this edit of {edit.after.label}, {problems[0]}.",
        f"Add {resize_step}, or use {format_option('keep_config')} if those tokens never occur.",
    )


def _count_token_ids(tokenizer_files: FileOpeners) -> int | None:
    """Return the highest token id plus one, or None if the vocabulary cannot be read."""
    if has_readable_vocabulary(tokenizer_files):
        with suppress(SurgeryError):
            return max(read_token_ids(tokenizer_files).values(), default=-1) + 1
    return None


def _get_vocabulary_sizes(model: Index) -> list[int]:
    model_settings = flatten_settings(model.config or {})
    return [value for key, value in model_settings.items() if key.endswith("vocab_size") and type(value) is int]
