"""Conservation: a save discards no data unless a step or an option requests it.

Each writer declares in its `PlannedSave` what it stores. This module compares that with the input, for any formats.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from ckptsurgeon.contents.approximation import AdapterExtracted
from ckptsurgeon.contents.assignments import ValuesAssigned
from ckptsurgeon.contents.changes import Modified, Recombined
from ckptsurgeon.contents.entries import DISTRIBUTED_KIND
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import escape_control_characters, format_option, format_step
from ckptsurgeon.formats.table import FORMATS
from ckptsurgeon.formats.torch.zip_file import TORCHSCRIPT_FORMAT
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.storage.paths import is_same_path, redact_address
from ckptsurgeon.text import format_count
from ckptsurgeon.validation.violation import PlannedOutput, Violation
lazy from ckptsurgeon.formats.huggingface.file_kinds import get_top_level_names
lazy from ckptsurgeon.validation import assignments, unrecorded_ties

_MAX_LISTED_FILES = 20
_MAX_SUGGESTED_EXTRACTS = 2
_MAX_DROPPED_ROOTS = 4  # with more top-level keys, a `drop` is suggested only if no `extract` applies


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    if output is None:
        return
    yield from _find_extracted_adapter_violations(index, output)
    yield from _find_omitted_entry_violations(index, output)
    if index.has_change(ValuesAssigned):
        yield from assignments.find_violations(index, output)
    yield from _find_omitted_file_violations(index, output)
    if index.has_change(Modified, Recombined) and _may_have_unrecorded_ties(output.source):
        yield from unrecorded_ties.find_violations(index)


def describe_omissions(index: Index, output: PlannedOutput) -> list[str]:
    """Return report notes that list the files and metadata that a valid `output` omits."""
    notes = []
    if output.directory is not None and not output.request.in_place:
        kinds = output.omitted_files
        container = "this output" if output.format.is_directory else "a single file"
        sharded_state = get_top_level_names(output.directory.sharded_state_files)
        files_by_reason = {
            "they contain the unedited weights": kinds.weight_copies,
            "they are mounted volumes or links to large directories": output.directory.external_directories,
            "they are used only for training": get_top_level_names(kinds.state + kinds.training_records),
            "only the weights of a sharded run are read, not its optimizer": sharded_state,
            f"{container} cannot store them": get_top_level_names(kinds.other),
        }
        notes += [
            f"left out, since {reason}: {_format_file_names(names)}"
            for reason, names in files_by_reason.items()
            if names
        ]
    metadata_keys = [key for key in index.metadata if key != "format"]
    if metadata_keys and not output.files.stores_metadata:
        notes.append(f"left out, since a {output.format.name} has no metadata: {format_name_list(metadata_keys)}")
    return notes


def _may_have_unrecorded_ties(source: Index) -> bool:
    if source.directory is not None and source.directory.is_pretrained and source.original.config is not None:
        return False  # the config declares them
    return any(row.name == source.format and not row.records_ties for row in FORMATS)


def _find_extracted_adapter_violations(index: Index, output: PlannedOutput) -> Iterator[Violation]:
    """Yield a violation if the output of `extract-lora` would lose its config, or would alter one of its inputs."""
    path = output.request.path
    for change in index.changes:
        if not isinstance(change, AdapterExtracted):
            continue
        if any(is_same_path(path, input_path) for input_path in change.input_paths):
            yield Violation(
                f"{redact_address(path)} is an input of extract-lora, and would no longer load as the same model.",
                "Write the adapter to a new directory.",
            )
        elif not output.format.is_directory:
            yield Violation(
                f"An adapter requires a directory for its config, but {redact_address(path)} is a single file.",
                "End the output's path with a /.",
            )


def _find_omitted_file_violations(index: Index, output: PlannedOutput) -> Iterator[Violation]:
    directory = output.directory
    if directory is None or directory.is_narrowed or output.request.weights_only:
        return
    lost_files = list(output.omitted_files.state)
    # No output can store a sharded optimizer, so converting such a run means consolidating its weights. Only a DCP
    # output could be mistaken for a checkpoint to resume from.
    if output.format.option == "dcp":
        lost_files += directory.sharded_state_files
    if not lost_files:
        return
    advice = f"To omit these files, pass {format_option('weights_only')}."
    if all(name in directory.files for name in lost_files):
        if index.original.format == "DCP folder":
            advice += f" To retain them, save to a directory with {format_option('format', 'dcp')}."
        elif output.format.option is None:
            advice += " To retain them, save to a directory: end the output's path with a /."
    yield Violation(
        f"{index.label} has training state or other tensors that {redact_address(output.request.path)} would lose: "
        f"{_format_file_names(get_top_level_names(lost_files))}.",
        advice,
    )


def _find_omitted_entry_violations(index: Index, output: PlannedOutput) -> Iterator[Violation]:
    stored_names = output.files.stored_entries
    if stored_names is None:
        return
    lost_names = [name for name in index.entries if name not in stored_names]
    if not lost_names:
        return
    tensor_kinds = [getattr(index.entries[name], "tensor_kind", None) for name in lost_names]
    if DISTRIBUTED_KIND in tensor_kinds:
        yield Violation(
            f"{index.label} contains only one rank's shards of {format_name_list(lost_names)}.",
            "Pass the directory with the files of all ranks.",
        )
        return
    noun = f"{tensor_kinds[0]} tensor" if all(tensor_kinds) else "value"
    yield Violation(
        f"safetensors stores only plain tensors, so {format_count(len(lost_names), noun)} would be lost: "
        f"{format_name_list(lost_names)}.",
        f"Use {' or '.join(_suggest_removal_steps(index, lost_names))} first{_suggest_formats(index)}.",
    )


def _suggest_removal_steps(index: Index, lost_names: Sequence[str]) -> list[str]:
    """Return alternative steps that each remove all `lost_names` from `index`."""
    bytes_by_root = Counter[str]()
    for name, entry in index.tensors.items():
        bytes_by_root[name.partition(".")[0]] += entry.data.nbytes
    roots_with_values = {name.partition(".")[0] for name in lost_names}
    containers = index.layout.containers if index.layout else {}
    tensor_roots = [
        root for root, _ in bytes_by_root.most_common() if root not in roots_with_values and f"{root}." in containers
    ]
    steps = [format_step("extract", root) for root in tensor_roots[:_MAX_SUGGESTED_EXTRACTS]]
    if not steps or len(roots_with_values) <= _MAX_DROPPED_ROOTS:
        steps.append(format_step("drop", suggest_selector(lost_names, index.entries)))
    return steps


def _suggest_formats(index: Index) -> str:
    if index.format == TORCHSCRIPT_FORMAT.name:
        return ""
    if "DCP" in index.format:
        return f", or save as .pth or with {format_option('format', 'dcp')}"
    return ", or save as .pth"


def _format_file_names(names: Sequence[str]) -> str:
    text = ", ".join(map(escape_control_characters, names[:_MAX_LISTED_FILES]))
    hidden_count = len(names) - _MAX_LISTED_FILES
    return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text
