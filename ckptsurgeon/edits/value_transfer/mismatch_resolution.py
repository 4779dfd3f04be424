"""Applies the `on_mismatch` policy of each tensor whose shape differs between source and destination."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.conversions.matching import ConvertedSource
from ckptsurgeon.edits.value_transfer import position_tables, shape_adaptation
from ckptsurgeon.edits.value_transfer.options import LoadOptions, Policy, PolicyTable
from ckptsurgeon.edits.value_transfer.position_tables import DeclaredGrids, choose_grid
from ckptsurgeon.edits.value_transfer.shape_adaptation import PolicyNotApplicableError
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.transformers_api import ModelConversions
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import fold_names
from ckptsurgeon.names.patch_grid import find_config_grids
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.staging import TemporaryFile
lazy from ckptsurgeon.edits.value_transfer.mismatch_advice import MismatchAdvice, ShapeMismatch


@dataclass
class MismatchResolver:
    """Adapts or skips the mismatched tensors of one transfer, and collects the unresolved ones for a single error."""

    original_source: Index  # the source as the caller passed it
    converted_source: ConvertedSource  # `original_source`, in the layout of the destination
    destination: Destination
    options: LoadOptions | None
    policies: PolicyTable  # the `on_mismatch` policy of each destination name
    report: Report  # receives the notes and the skipped names
    _mismatches: list[ShapeMismatch] = field(default_factory=list, init=False)
    _names_by_note: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list), init=False)

    def adapt_shape(
        self, group: Sequence[str], source_name: str, data: LazyTensor, any_shape: bool
    ) -> LazyTensor | None:
        """Apply `on_mismatch` to `data`, whose shape differs. Returns None if the tensor is skipped or unresolved."""
        name = self._choose_policy_name(group)
        target = self.destination.tensors[name]
        policy = self.policies[name]
        if {data.shape, target.shape} == {(), (1,)}:  # torch before 0.4 had no scalars
            return data.slice_flat(0, target.shape)
        if any_shape and policy == "error":
            return data
        if not data.size and target.size:
            raise SurgeryError(
                f"{escape_control_characters(name)} is {data.shape} in {self.converted_source.index.label} but "
                f"{target.shape} in "
                f"{self.destination.names.label}: an empty placeholder, as DeepSpeed ZeRO-3 saves for a sharded "
                "weight.",
                "Pass the directory that contains the *_optim_states.pt files, which store the weights.",
            )
        adapted = None
        failure = None
        if policy == "skip":
            self.report.skipped.update(dict.fromkeys(group, f"{data.shape} in the source, not {target.shape}"))
        elif policy != "error":
            try:
                adapted, description = self._apply_policy(policy, name, source_name, data)
                self._names_by_note[description].append(name)
            except PolicyNotApplicableError as error:
                failure = str(error)
        mismatch = ShapeMismatch(
            group, self._get_selectable_name(source_name), data.shape, target.shape, policy, failure
        )
        self._mismatches.append(
            self._diagnose_mismatch(mismatch, source_name, data) if mismatch.is_unresolved else mismatch
        )
        return adapted

    def _apply_policy(self, policy: Policy, name: str, source_name: str, data: LazyTensor) -> tuple[LazyTensor, str]:
        target = self.destination.tensors[name]
        if name in self.destination.quantized:  # only a square matrix gets here, as other shapes were rejected
            raise PolicyNotApplicableError("it is quantized, and its scales would no longer match")
        if callable(policy):
            return shape_adaptation.call_shape_adapter(policy, data, target, name, self._adapter_results)
        if policy == "transpose":
            return shape_adaptation.transpose_matrix(data, target, name)
        if self._mixes_fused_parts(name, source_name, data):
            raise PolicyNotApplicableError("it is fused from several tensors, and resizing would mix their elements")
        if policy == "overlap":
            return shape_adaptation.copy_overlap(data, target, name)
        if policy == "channels":
            return shape_adaptation.adapt_input_channels(data, target, name)
        if policy == "inflate":
            return shape_adaptation.inflate_kernel(data, target, name)
        return self._interpolate_tensor(name, source_name, data)

    def _interpolate_tensor(self, name: str, source_name: str, data: LazyTensor) -> tuple[LazyTensor, str]:
        tensors = self.destination.tensors
        is_explicit = self.policies.rules.get(name) == "interpolate"
        if not shape_adaptation.differs_in_kernel_size(data.shape, tensors[name].shape):
            grids = self._find_patch_grids(name, source_name, data)
            return position_tables.interpolate_positions(
                data, tensors[name], name, is_explicit=is_explicit, model_tensors=tensors, grids=grids
            )
        if not is_explicit and not position_tables.is_patch_embedding(name, tensors):
            raise PolicyNotApplicableError(
                "it is a convolution that may not embed patches (if it does, select it with an explicit rule)"
            )
        return shape_adaptation.resample_patch_kernel(data, tensors[name], name)

    @cached_property
    def _adapter_results(self) -> TemporaryFile:
        return TemporaryFile()

    def _mixes_fused_parts(self, name: str, source_name: str, data: LazyTensor) -> bool:
        """Whether resizing `data` would mix the parts of a fused tensor. Changing the size of a stack does not."""
        is_fused = source_name in self.converted_source.fused or any(
            model.is_fused_tensor(name) for model in self._conversions
        )
        return is_fused and (len(data.shape) < 3 or data.shape[1:] != self.destination.tensors[name].shape[1:])

    @cached_property
    def _conversions(self) -> list[ModelConversions]:
        return list(self.destination.find_conversions(()))

    def _find_patch_grids(self, name: str, source_name: str, data: LazyTensor) -> DeclaredGrids:
        source_grids = list(find_config_grids(self.original_source.config, self.original_source.shapes))
        if self.options and self.options.find_source_grids:
            source_grids += self.options.find_source_grids(source_name)
        destination_grids = list(self.destination.find_patch_grids(name))
        checkpoint = self.destination.file
        if isinstance(checkpoint, Index):
            destination_grids += find_config_grids(checkpoint.config, checkpoint.shapes)
        return DeclaredGrids(
            choose_grid(source_grids, data.shape),
            choose_grid(destination_grids, self.destination.tensors[name].shape),
        )

    @cached_property
    def may_adapt_equal_shapes(self) -> bool:
        """Whether `needs_adaptation` can be true for any tensor."""
        return self.policies.includes_policy("interpolate") or self.policies.includes_policy("transpose")

    def needs_adaptation(self, group: Sequence[str], source_name: str, data: LazyTensor) -> bool:
        """Whether the policy applies despite equal shapes: to a selected square matrix, or to another patch grid."""
        name = self._choose_policy_name(group)
        if self.policies.rules.get(name) == "transpose":
            return _is_square_matrix(data)
        return (
            self.policies[name] == "interpolate"
            and position_tables.has_position_table_name(name)
            and len(data.shape) in (2, 3)
            and self._find_patch_grids(name, source_name, data).has_different_sizes
        )

    def requires_stored_rows(self, group: Sequence[str]) -> bool:
        """Whether the policy of the tie `group` applies to a mismatched tensor as it is stored, with unaligned rows."""
        policy = self.policies[self._choose_policy_name(group)]
        return callable(policy) or policy in ("skip", "transpose")

    def _choose_policy_name(self, group: Sequence[str]) -> str:
        """Return the name in the tie `group` whose policy applies."""
        return next((alias for alias in group if alias in self.policies.rules), group[0])

    def _diagnose_mismatch(self, mismatch: ShapeMismatch, source_name: str, data: LazyTensor) -> ShapeMismatch:
        """Add to an unresolved `mismatch` the facts that the advice depends on."""
        name = mismatch.names[0]
        applicable_policy = None
        for policy in ("interpolate", "inflate"):
            with suppress(PolicyNotApplicableError):
                self._apply_policy(policy, name, source_name, data)
                applicable_policy = policy
        return replace(
            mismatch,
            applicable_policy=applicable_policy,
            mixes_fused_parts=self._mixes_fused_parts(name, source_name, data),
        )

    def _get_selectable_name(self, source_name: str | None) -> str | None:
        return None if source_name in self.converted_source.origins else source_name

    def finish_adaptation(self, values: Mapping[str, LazyTensor], sources: Mapping[str, str]) -> None:
        """Add the notes to the report, or raise one error that lists all mismatches that no policy resolved.

        Args:
            values: The value of each tensor that will be written.
            sources: The source name of each destination name.
        """
        for note, names in self._names_by_note.items():
            self.report.notes += [f"{selector}: {note}" for selector in fold_names(names)]
        has_unresolved = any(mismatch.is_unresolved for mismatch in self._mismatches)
        if not has_unresolved and not self.policies.includes_policy("transpose"):
            return
        squares = list(self._iter_undecided_squares(values, sources))
        if has_unresolved or any(square.policy == "transpose" for square in squares):
            raise MismatchAdvice(
                self._mismatches,
                squares,
                self.converted_source.index.label,
                self.original_source.entries,
                self.destination.names.label,
                self.destination.tensors,
                offers_policies=self.options is not None,
            ).build_error()

    def _iter_undecided_squares(
        self, values: Mapping[str, LazyTensor], sources: Mapping[str, str]
    ) -> Iterator[ShapeMismatch]:
        """Yield the square matrices of which no rule reliably states whether they are transposed.

        Rules for "transpose" are unreliable if they also select a matrix that is evidently not transposed.
        """
        adapted_names = {name for mismatch in self._mismatches for name in mismatch.names}
        are_rules_too_broad = any(
            policy == "transpose" and name in values and name not in adapted_names and _is_matrix(values[name])
            for name, policy in self.policies.rules.items()
        )
        for name, data in values.items():
            rule = self.policies.rules.get(name)
            is_undecided = are_rules_too_broad if rule == "transpose" else name not in adapted_names
            if is_undecided and _is_square_matrix(data):
                source_name = self._get_selectable_name(sources.get(name))
                yield ShapeMismatch([name], source_name, data.shape, data.shape, self.policies[name])


def _is_matrix(data: LazyTensor) -> bool:
    return len(data.shape) == 2 and min(data.shape) > 1


def _is_square_matrix(data: LazyTensor) -> bool:
    return _is_matrix(data) and data.shape[0] == data.shape[1]
