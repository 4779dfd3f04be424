"""Lowers expressions to edits of single named tensors, in the order in which they can be applied."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptsurgeon.activations.expressions import (
    ConcatExpression,
    Expression,
    PermuteExpression,
    PickExpression,
    ReshapeExpression,
    SourceReference,
    SplitExpression,
    ZerosExpression,
    build_split,
)
from ckptsurgeon.tensors.lazy import Shape

_STAGING_PREFIX = "source"


class NamedEdit(NamedTuple):
    """An edit command on exact names. Without `outputs`, it changes its input in place, or drops it."""

    command: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    arguments: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


def lower_expressions(expressions: Mapping[str, Expression], source_names: Collection[str]) -> list[list[NamedEdit]]:
    """Return stages of edits after which the tensors `source_names` have become exactly `expressions`."""
    used_names = {name for expression in expressions.values() for name in expression.iter_source_names()}
    drops = [NamedEdit("drop", (name,)) for name in source_names if name not in used_names]
    edits = _Lowering(expressions, "").edits
    if used_names.isdisjoint(name for edit in edits for name in edit.outputs):
        return [drops, edits]
    # A new name is also the name of another source tensor, so all source names are moved away first.
    prefix = f"{_STAGING_PREFIX}."
    while any(name.startswith(prefix) for name in (*used_names, *expressions)):
        prefix = f"_{prefix}"
    renames = [NamedEdit("rename", (name,), (prefix + name,)) for name in source_names if name in used_names]
    return [drops, renames, _Lowering(expressions, prefix).edits]


class _Lowering:
    """The `edits` that compute `expressions` from the source's tensors, whose names start with `source_prefix`.

    Edits consume their inputs, so a value with several consumers is duplicated for each further one.
    """

    def __init__(self, expressions: Mapping[str, Expression], source_prefix: str) -> None:
        self.edits: list[NamedEdit] = []
        self._source_prefix = source_prefix
        self._requests: dict[Expression, list[str]] = defaultdict(list)  # the name that each consumer would prefer
        self._names: dict[Expression, str] = {}  # the name that the first consumer gets
        for name, expression in expressions.items():
            self._request_value(expression, name)
        for name, expression in expressions.items():
            current_name = self._emit_value(expression, name)
            if current_name != name:
                self.edits.append(NamedEdit("rename", (current_name,), (name,)))

    def _request_value(self, expression: Expression, name: str) -> None:
        is_computed = any(self._requests[result] for result in _list_results(expression))
        self._requests[expression].append(name)
        if not is_computed:
            for operand, operand_name in self._name_operands(expression, name):
                self._request_value(operand, operand_name)

    def _name_operands(self, expression: Expression, name: str) -> list[tuple[Expression, str]]:
        if isinstance(expression, ConcatExpression):
            return [(operand, f"{name}_part{index}") for index, operand in enumerate(expression.operands)]
        suffix = "_fused" if isinstance(expression, SplitExpression) else ""
        return [(operand, name + suffix) for operand in expression.operands]

    def _emit_value(self, expression: Expression, request: str) -> str:
        """Emit the edits for `expression` unless that is done, and return its name for the consumer `request`."""
        if expression not in self._names:
            inputs = tuple(self._emit_value(*operand) for operand in self._name_operands(expression, request))
            results = _list_results(expression)
            self._names.update(zip(results, self._emit_edit(expression, inputs), strict=True))
            for result in results:
                name = self._names[result]
                if not self._requests[result]:
                    self.edits.append(NamedEdit("drop", (name,)))
                self.edits += [NamedEdit("duplicate", (name,), (copy,)) for copy in self._requests[result][1:]]
        return self._names[expression] if request == self._requests[expression][0] else request

    def _emit_edit(self, expression: Expression, inputs: tuple[str, ...]) -> tuple[str, ...]:
        """Emit the one edit that computes `expression` from `inputs`, and return the names of its results."""
        match expression:
            case SourceReference(name=name):
                return (self._source_prefix + name,)
            case ReshapeExpression(shape=shape):
                edit = NamedEdit("reshape", inputs, arguments=(_generalize_shape(shape),))
            case ZerosExpression():
                edit = NamedEdit("scale", inputs, arguments=(0,))
            case PermuteExpression(dims=dims):
                edit = NamedEdit("permute", inputs, arguments=(dims,))
            case PickExpression(dim=dim, indices=indices):
                edit = NamedEdit("pick", inputs, arguments=(indices,), options=(("dim", dim),))
            case ConcatExpression(dim=dim):
                outputs = (self._requests[expression][0],)
                edit = NamedEdit("concat", inputs, outputs, options=(("dim", dim),) if dim else ())
            case SplitExpression():
                edit = self._build_split_edit(expression, inputs[0])
        self.edits.append(edit)
        return edit.outputs or inputs

    def _build_split_edit(self, expression: SplitExpression, input_name: str) -> NamedEdit:
        outputs = tuple(
            self._requests[part][0] if self._requests[part] else f"{input_name}_unused{index}"
            for index, part in enumerate(_list_results(expression))
        )
        options: dict[str, Any] = {"dim": expression.dim} if expression.dim else {}
        if len(set(expression.sizes)) > 1:
            options["sizes"] = expression.sizes
        return NamedEdit("split", (input_name,), outputs, options=tuple(options.items()))


def _list_results(expression: Expression) -> list[Expression]:
    """Return all results of the edit that computes `expression`. Only a split has several."""
    if isinstance(expression, SplitExpression):
        return build_split(expression.operands[0], expression.sizes, expression.dim)
    return [expression]


def _generalize_shape(shape: Shape) -> Shape:
    """Use -1 in the shape of a vector. Other shapes stay explicit, so that a recipe fails on other head sizes."""
    if sum(size != 1 for size in shape) == 1:
        return tuple(1 if size == 1 else -1 for size in shape)
    return shape
