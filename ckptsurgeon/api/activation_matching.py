"""What `load` and `match` do with `example_inputs`: search for the mapping, build its recipe, and verify that."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import nn

from ckptsurgeon.activations import messages
from ckptsurgeon.activations.generalization import generalize_edits
from ckptsurgeon.activations.matching import ActivationMatch
from ckptsurgeon.activations.recipe import Recipe, RecipeStep
from ckptsurgeon.activations.tensor_edits import NamedEdit, lower_expressions
from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.sources import Source, as_index, is_model
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.value_transfer.options import OnMissing, PolicyTable
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model.forward_passes import ExampleInputs
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Selection, Selector

_CONSTANT_REASON = "a constant that the source does not store"
_UNVERIFIED_REASON = "not used by the forward pass"


@dataclass
class VerifiedConversion:
    """A source in the target's layout, and the match from which it was built."""

    match: ActivationMatch
    recipe: Recipe
    index: Index
    unused_names: list[str]

    @classmethod
    def from_models(
        cls, source: CheckpointBase, target: Source, example_inputs: ExampleInputs, selected: Collection[str]
    ) -> VerifiedConversion:
        match = ActivationMatch(_get_model(source, "source"), _get_model(target, "target"), example_inputs, selected)
        source_index = as_index(source)
        edits = lower_expressions(match.expressions, source_index.entries)
        recipe = Recipe(generalize_edits(edits, source_index.entries), [])
        index = as_index(recipe.apply(source))
        recipe.notes.append(match.verify_real_weights(index))
        used_names = {name for expression in match.expressions.values() for name in expression.iter_source_names()}
        unused_names = [
            name for name in source_index.tensors if match.source.ties.get_first_name(name) not in used_names
        ]
        # A plain state_dict: the edits need not be propagated, and the source's module versions no longer apply.
        return cls(match, recipe, Index(index.entries, source_index.label), unused_names)

    def narrow_selection(self, destination: ModelDestination, selection: Selection, on_missing: OnMissing) -> Selection:
        """Return `selection` without the tensors that have no match. Raises unless `on_missing` skips them."""
        policies = PolicyTable("on_missing", on_missing, ("error", "skip"), destination.names)
        required_names = [name for name in self.match.unverified if policies[name] == "error"]
        if required_names:
            raise messages.build_unverified_error(required_names, self.match.target, may_skip=True)
        unmatched_names = {*self.match.constants, *self.match.unverified}
        selected = {name: kind for name, kind in selection.selected.items() if name not in unmatched_names}
        return Selection(selected, selection.excluded)

    def complete_report(self, report: Report) -> Report:
        skipped = dict.fromkeys(self.match.constants, _CONSTANT_REASON)
        skipped |= dict.fromkeys(self.match.unverified, _UNVERIFIED_REASON)
        notes = [*self.recipe.notes, *report.notes]
        return replace(report, skipped=report.skipped | skipped, unused=self.unused_names, notes=notes)


def infer_recipe(
    source: CheckpointBase,
    target: Source,
    example_inputs: ExampleInputs,
    only: Selector | None,
    exclude: Selector | None,
) -> Recipe:
    """Return the recipe that converts a checkpoint of the model `source` to the selected tensors of `target`."""
    destination = ModelDestination.build_for_load(ModelView(_get_model(target, "target")))
    selection = destination.select_names_for_load(only, exclude)
    conversion = VerifiedConversion.from_models(source, target, example_inputs, selection.selected)
    match = conversion.match
    recipe = conversion.recipe
    for names, reason in ((match.constants, _CONSTANT_REASON), (match.unverified, _UNVERIFIED_REASON)):
        if names:
            recipe.notes.append(f"not produced ({reason}): {format_name_list(names, len(names))}")
    size_checks = _build_size_checks(match, as_index(source))
    if size_checks:
        recipe.steps[:0] = size_checks
        recipe.notes.append("the leading reshape steps change nothing, but fail on a checkpoint of another width")
    if transformers_api.is_pretrained_model(match.source.view.modules[""]):
        recipe.steps.insert(0, RecipeStep("convert", (), {"model_layout": True}))
    return recipe


def _build_size_checks(match: ActivationMatch, source: Index) -> list[RecipeStep]:
    """Return steps that fail if a matrix whose layout was inferred has another size, for which it may be wrong."""
    edits = [
        NamedEdit("reshape", (name,), arguments=(source.shapes[name],)) for name in match.list_layout_dependent_names()
    ]
    return generalize_edits([edits], source.entries)


def _get_model(source: Source | CheckpointBase, role: str) -> nn.Module:
    model = source._model if isinstance(source, CheckpointBase) else source  # noqa: SLF001
    if not is_model(model):
        raise SurgeryError(
            f"example_inputs requires the {role} to be a model, since matching runs it. "
            "A file, a dict or an edited Checkpoint has no code to run.",
            f"Build the {role}'s model, load its weights into it, and pass that model.",
        )
    return model
