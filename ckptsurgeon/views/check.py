"""Checking a checkpoint for corrupt data and for values that would break a model."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats.huggingface.file_names import is_training_file
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.propagation.optimizer.stage import describe_misaligned_optimizers
from ckptsurgeon.tensors.checksums import find_corrupt_sources, validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.text import format_count, format_section
from ckptsurgeon.validation.stage import find_violations
from ckptsurgeon.views.statistics import count_non_finite_values
from ckptsurgeon.views.tensor_files import IndexOpener, find_other_tensor_files


@dataclass(repr=False)
class Findings:
    """The result of `check`: `problems`, and `notes` on harmless findings and on data that could not be scanned."""

    label: str
    tensors: int
    checksums: int
    problems: list[str]
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """Return the findings as plain data.

        Returns:
            A dict of `ok`, `problems` and `notes`, and the numbers of `tensors` and `checksums` that were read.

        Raises:
            Nothing.

        Example:
            >>> cs.open(nn.Linear(4, 2)).check().to_dict()
            {'ok': True, 'tensors': 2, 'checksums': 0, 'problems': [], 'notes': []}
        """
        return {"ok": self.ok, **{key: value for key, value in asdict(self).items() if key != "label"}}

    def __str__(self) -> str:
        verdict = "ok" if self.ok else format_count(len(self.problems), "problem")
        tensors = format_count(self.tensors, "tensor")
        checksums = format_count(self.checksums, "checksum")
        heading = f"{self.label}: {verdict} ({tensors} and {checksums} read)"
        return "\n".join(
            map(
                escape_control_characters,
                [heading, *format_section("problem", self.problems), *format_section("note", self.notes)],
            )
        )

    __repr__ = __str__


def check_index(index: Index) -> Findings:
    """Check the tensors of `index`, each other file of its directory, and the invariants of a save."""
    findings = Findings(index.label, 0, 0, [], [])
    is_readable = _scan_tensors(index, findings)
    if not is_readable:
        return findings
    are_other_files_readable = True
    for name, opener in find_other_tensor_files(index).items():
        are_other_files_readable &= _scan_other_file(name, opener, findings)
    findings.problems += [violation.problem for violation in find_violations(index)]
    placeholders = _find_sharded_weight_placeholders(index)
    if placeholders:
        findings.problems.append(
            f"empty placeholders, as DeepSpeed ZeRO-3 saves, in {format_name_list(placeholders)}: "
            "the directory with its *_optim_states.pt contains the weight values"
        )
    if are_other_files_readable:
        findings.notes += describe_misaligned_optimizers(index)
    return findings


def _scan_other_file(name: str, opener: IndexOpener, findings: Findings) -> bool:
    """Add the findings on the file `name` to `findings`. Return False if it is a corrupt part of the checkpoint."""
    try:
        return _scan_tensors(opener(), findings, location=f"{name}: ")
    except SurgeryError as error:
        cause = str(error).partition("\n")[0]
    # Other programs use the suffixes of torch files too, such as .bin and .pkl.
    if is_training_file(name) or name.endswith(".safetensors"):
        findings.problems.append(f"{name}: {cause}")
        return False
    findings.notes.append(f"{name} is not checked: {cause}")
    return True


def _scan_tensors(index: Index, findings: Findings, location: str = "") -> bool:
    """Add the findings on the tensors of `index`, each prefixed with `location`. Return False if a CRC is wrong."""
    tensors = {name: entry.data for name, entry in (index.tensors | index.non_persistent_buffers).items()}
    findings.tensors += len(tensors)
    findings.checksums += len(index.checksums)
    corrupt = find_corrupt_sources(index.checksums)
    if corrupt:
        more = f" and {len(corrupt) - 1:,} more" if corrupt[1:] else ""
        findings.problems.append(f"{corrupt[0].path} is corrupt: the CRC is wrong for {corrupt[0].name}{more}")
        return False

    validate_readable(tensors.values())
    for file_check in index.file_checks:
        problem = file_check()
        if problem:
            findings.problems.append(location + problem)
    _report_non_finite_values(index, tensors, findings, location)
    _report_unscanned_tensors(index, tensors, findings, location)
    return True


def _report_non_finite_values(
    index: Index, tensors: Mapping[str, LazyTensor], findings: Findings, location: str
) -> None:
    nan_counts, inf_counts = _count_non_finite_values_by_name(index, tensors)
    # A trainer's "best score so far" is initialised to infinity.
    score_names = [name for name in inf_counts if index.roles[name] is Role.CALLBACK_SCORE]
    if score_names:
        findings.notes.append(f"{location}inf in {format_name_list(score_names)}")
    for name in score_names:
        del inf_counts[name]
    for kind, counts in (("NaN", nan_counts), ("inf", inf_counts)):
        if counts:
            findings.problems.append(f"{location}{sum(counts.values()):,} {kind} in {format_name_list(counts)}")


def _report_unscanned_tensors(
    index: Index, tensors: Mapping[str, LazyTensor], findings: Findings, location: str
) -> None:
    """Report meta tensors as a problem, and other tensors whose values cannot be decoded as a note."""
    kinds = {name: entry.tensor_kind for name, entry in index.entries.items() if isinstance(entry, ValueEntry)}
    meta_names = [name for name, kind in kinds.items() if kind == "meta"]
    if meta_names:
        findings.problems.append(f"{location}meta tensors, which have no values, in {format_name_list(meta_names)}")
    unscanned_names = [name for name, kind in kinds.items() if kind not in (None, "meta")]
    unscanned_names += [name for name, data in tensors.items() if data.dtype.kind == "opaque"]
    if unscanned_names:
        findings.notes.append(f"{location}not searched for NaN: {format_name_list(unscanned_names)}")


def _count_non_finite_values_by_name(
    index: Index, tensors: Mapping[str, LazyTensor]
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the counts of NaN and of inf elements, by name, for the tensors that have any."""
    packed = {weight.codes for weight in index.roles.quantized.weights if not weight.is_scaled}  # bits, in any dtype
    floats = {name: data for name, data in tensors.items() if data.dtype.is_inexact and name not in packed}
    distinct = list(dict.fromkeys(floats.values()))
    counts = dict(zip(distinct, count_non_finite_values(distinct), strict=True))
    nan_counts = {name: counts[data][0] for name, data in floats.items() if counts[data][0]}
    inf_counts = {name: counts[data][1] for name, data in floats.items() if counts[data][1]}
    return nan_counts, inf_counts


def _find_sharded_weight_placeholders(index: Index) -> Collection[str]:
    """Return the empty tensors that replace sharded weights, as opposed to those that are empty by design.

    Without DeepSpeed's list of shapes, the evidence is that ZeRO-3 empties most weights. e3nn has a few empty weights
    by design, in modules with an `output_mask`.
    """
    listed_names = index.roles.find_names(Role.PLACEHOLDER)
    if listed_names:
        return listed_names
    shapes = {name: entry.data.shape for name, entry in index.tensors.items()}
    weight_names = [
        name for name in shapes if name.endswith("weight") and name.removesuffix("weight") + "output_mask" not in shapes
    ]
    empty_names = [name for name in weight_names if shapes[name] == (0,)]
    matrix_count = sum(len(shapes[name]) > 1 for name in weight_names)
    are_most_empty = 2 * len(empty_names) > len(weight_names) or len(empty_names) > matrix_count > 0
    return empty_names if are_most_empty else []
