"""The result of `inspect`: a one-screen summary of a checkpoint."""

import math
import shutil
import textwrap
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import describe_node, is_scalar
from ckptsurgeon.contents.quantized_weights import QuantizedSize, find_quantized_sizes
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES
from ckptsurgeon.edits.selection import get_numeric_tensors
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.text import (
    SPARKLINE_BARS,
    abbreviate_number,
    as_html,
    format_byte_size,
    format_count,
    format_section,
    format_table,
    truncate_middle,
)
from ckptsurgeon.views.inspect_tree import TreeRow, build_tree_rows
from ckptsurgeon.views.optimizer_summary import STATE_TABLE_HEADINGS, OptimizerStateTotals, summarize_optimizer_state
from ckptsurgeon.views.statistics import Statistics, combine_statistics, compute_statistics

_MAX_ROWS = 32
_MAX_VALUES = 8
_MAX_METADATA_LENGTH = 200  # characters of one value; a GGUF file stores its whole vocabulary in one
_STATISTICS_HEADINGS = ["mean", "std", "min", "max", "zeros", "NaN/inf", "histogram"]
_OPTIONAL_HEADINGS = ["params", "shape", "zeros", "mean"]  # a narrow table of statistics omits these, in this order
_MIN_NAME_WIDTH = 32


def summarize_index(index: Index, only: Selector | None, exclude: Selector | None, stats: bool) -> Summary:
    selected_names = index.names.select_names(only, exclude).selected if index.entries else {}
    tensors = {name: entry.data for name, entry in index.tensors.items() if name in selected_names}
    values = {
        name: entry for name, entry in index.entries.items() if name in selected_names and isinstance(entry, ValueEntry)
    }
    statistics_by_name = None
    if stats:
        decoded_tensors = get_numeric_tensors(index)
        numeric_tensors = {name: decoded_tensors[name] for name in tensors if name in decoded_tensors}
        validate_readable(numeric_tensors.values(), undoable=True)
        statistics_by_name = dict(zip(numeric_tensors, compute_statistics(list(numeric_tensors.values())), strict=True))
    return Summary(index, tensors, values, statistics_by_name, only is None)


@dataclass(repr=False)
class Summary:
    """A summary of a checkpoint's content. It prints as a tree that fits the screen."""

    _index: Index
    _tensors: Mapping[str, LazyTensor]
    _values: Mapping[str, ValueEntry]
    _statistics: Mapping[str, Statistics] | None
    _includes_optimizer_files: bool

    @cached_property
    def _weights(self) -> Mapping[str, LazyTensor]:
        """The tensors that are not optimizer state."""
        state_names = self._index.roles.find_names(*OPTIMIZER_ROLES)
        return {name: data for name, data in self._tensors.items() if name not in state_names}

    @cached_property
    def _optimizer_state(self) -> list[OptimizerStateTotals]:
        state_names = [name for name in self._tensors if name not in self._weights and name not in self._tied_aliases]
        return summarize_optimizer_state(self._index, state_names, self._includes_optimizer_files)

    @cached_property
    def _quantized_sizes(self) -> Mapping[str, QuantizedSize]:
        return find_quantized_sizes(self._index)

    @cached_property
    def _quantization_counts(self) -> Mapping[str, int]:
        """The number of weights for each quantization kind."""
        return Counter(size.kind for name, size in self._quantized_sizes.items() if name in self._tensors)

    @cached_property
    def _ties(self) -> list[list[str]]:
        return self._index.find_ties(self._tensors).groups

    @cached_property
    def _tied_aliases(self) -> set[str]:
        """The selected names of each tie except its first, which the totals must not count again."""
        aliases: set[str] = set()
        for group in self._ties:
            selected_names = [name for name in group if name in self._tensors]
            aliases.update(selected_names[1:])
        return aliases

    def _compute_totals(self, names: Collection[str]) -> tuple[int, int]:
        """Return the parameter count of the unquantized model, and the stored byte count. A tie is counted once."""
        quantized = self._index.roles.quantized
        parameter_count = 0
        nbytes = 0
        for name in names:
            if name in self._tied_aliases:
                continue
            size = self._quantized_sizes.get(name)
            nbytes += (size or self._tensors[name]).nbytes
            if size:
                parameter_count += size.parameter_count
            elif name not in quantized:
                parameter_count += self._tensors[name].size
        return parameter_count, nbytes

    def to_dict(self) -> dict[str, Any]:
        """Return the summary as plain data.

        Returns:
            A dict of `format`, `parameters`, `bytes`, `tensors`, `ties`, `values`, `metadata`, `quantization` and
            `optimizer_state`. `parameters` and `bytes` count only the weights and buffers.

        Raises:
            Nothing.

        Example:
            >>> cs.open(nn.Linear(4, 2)).inspect().to_dict()["tensors"]["bias"]
            {'dtype': 'float32', 'shape': [2], 'bytes': 8}
        """
        tensors: dict[str, dict[str, Any]] = {
            name: {"dtype": data.dtype.name, "shape": list(data.shape), "bytes": data.nbytes}
            for name, data in self._tensors.items()
        }
        for name, statistics in (self._statistics or {}).items():
            tensors[name].update(
                {key: getattr(statistics, key) for key in ("mean", "std", "min", "max", "zeros", "nan", "inf")}
            )
            histogram = statistics.histogram
            edges = [statistics.min, *histogram.inner_edges, statistics.max] if statistics.count else []
            tensors[name]["histogram"] = {"edges": edges, "counts": list(histogram.counts)}
        parameter_count, nbytes = self._compute_totals(self._weights)
        return {
            "format": self._index.format,
            "parameters": parameter_count,
            "bytes": nbytes,
            "tensors": tensors,
            "ties": self._ties,
            "values": {
                name: value.node if is_scalar(value.node) else _describe_value(value)
                for name, value in self._values.items()
            },
            "metadata": dict(self._index.metadata),
            "quantization": dict(self._quantization_counts),
            "optimizer_state": [totals.to_dict() for totals in self._optimizer_state],
        }

    def text(self, width: int | None = None, *, everything: bool = False) -> str:
        """Format the summary as `print` shows it.

        Args:
            width: The maximum line width. By default, the terminal's width.
            everything: Show each tensor and value on a separate line, without folding or truncation.

        Returns:
            A multi-line string.

        Raises:
            Nothing.

        Example:
            >>> cs.open(nn.Linear(4, 2)).inspect().text().splitlines()[0]
            'the given Linear: memory, 2 tensors, 10 parameters, 40 B, float32'
        """
        width = width or shutil.get_terminal_size((120, 24)).columns
        element_counts = self._count_elements_by_dtype()
        main_dtype = element_counts.most_common(1)[0][0] if element_counts else ""
        lines = [self._format_heading(main_dtype, has_mixed_dtypes=len(element_counts) > 1)]
        # Statistics are per tensor, so optimizer state is listed too if the selection contains nothing else.
        lists_optimizer_state = everything or (self._statistics is not None and not self._weights)
        listed_tensors = self._tensors if lists_optimizer_state else self._weights
        if listed_tensors:
            lines += ["", *self._format_tensor_table(listed_tensors, main_dtype, width, everything)]
        if self._optimizer_state:
            lines += ["", *self._format_optimizer_table(width)]
        section_lines = self._format_sections(everything)
        if section_lines:
            lines.append("")
        for line in section_lines:
            lines += textwrap.wrap(
                escape_control_characters(line[2:]), width, subsequent_indent=" " * 11, break_on_hyphens=False
            )
        return "\n".join(map(escape_control_characters, lines))

    def _count_elements_by_dtype(self) -> Counter[str]:
        element_counts = Counter[str]()
        for data in (self._weights or self._tensors).values():
            element_counts[data.dtype.name] += data.size
        return element_counts

    def _format_heading(self, main_dtype: str, has_mixed_dtypes: bool) -> str:
        parameter_count, nbytes = self._compute_totals(self._weights)
        facts = [
            self._index.format,
            format_count(len(self._weights), "tensor"),
            f"{abbreviate_number(parameter_count)} parameters",
            format_byte_size(nbytes),
        ]
        if main_dtype:
            facts.append(f"mostly {main_dtype}" if has_mixed_dtypes else main_dtype)
        return f"{self._index.label}: {', '.join(facts)}"

    def _format_optimizer_table(self, width: int) -> list[str]:
        rows = [list(STATE_TABLE_HEADINGS)]
        for totals in self._optimizer_state[:_MAX_ROWS]:
            sizes = [
                f"{totals.tensor_count:,}",
                abbreviate_number(totals.element_count),
                format_byte_size(totals.nbytes),
            ]
            rows.append([totals.optimizer, totals.state_key, *sizes])
        return format_table(rows, "<<>>>", width)

    def _format_sections(self, everything: bool) -> list[str]:
        """Format the quantization, the ties, the non-tensor values and the metadata."""
        items_by_label = {
            "codes": [
                f"{format_count(weight_count, 'weight')} quantized as {kind}"
                for kind, weight_count in self._quantization_counts.items()
            ],
            "tied": [" = ".join(group) for group in self._ties],
            "values": list(map(self._format_value, self._values)) if everything else self._format_grouped_values(),
            "metadata": [
                f"{key} = {text if everything else truncate_middle(text, _MAX_METADATA_LENGTH)}"
                for key, text in self._index.metadata.items()
                if everything or (key, text) != ("format", "pt")
            ],
        }
        lines = []
        for label, items in items_by_label.items():
            lines += format_section(label, items, len(items) if everything else 2 * _MAX_VALUES)
        return lines

    def _format_tensor_table(
        self, tensors: Mapping[str, LazyTensor], main_dtype: str, width: int, everything: bool
    ) -> list[str]:
        rows = self._build_rows(tensors, everything)
        shown_rows = rows if everything else rows[: 3 * _MAX_ROWS]
        cells = [["name", "shape", "params", *(["bytes"] if self._statistics is None else _STATISTICS_HEADINGS)]]
        cells += [self._format_row(row, main_dtype, width) for row in shown_rows]
        if self._statistics is not None and not everything:
            cells = _omit_optional_columns(cells, width)
        alignments = "".join("<" if heading in ("name", "shape", "histogram") else ">" for heading in cells[0])
        lines = format_table(cells, alignments, None if everything else width)
        if len(rows) > len(shown_rows):
            lines.append(f"... and {len(rows) - len(shown_rows):,} more")
        return lines

    def _build_rows(self, tensors: Mapping[str, LazyTensor], everything: bool) -> list[TreeRow]:
        specs = {name: (data.dtype.name, data.shape) for name, data in tensors.items()}
        if everything:
            return [TreeRow(name, [name], 0, spec) for name, spec in specs.items()]
        sizes = {name: data.nbytes for name, data in tensors.items()}
        has_statistics = self._statistics is not None
        max_rows = 2 * _MAX_ROWS if has_statistics else _MAX_ROWS
        return build_tree_rows(specs, sizes, max_rows, tensor_rows=has_statistics)

    def _format_row(self, row: TreeRow, main_dtype: str, width: int) -> list[str]:
        parameter_count, nbytes = self._compute_totals(row.names)
        is_only_aliases = not parameter_count and self._tied_aliases.issuperset(row.names)
        cells = [
            "  " * row.depth + row.label,
            truncate_middle(_format_row_shapes(row, main_dtype), max(24, width // 2 - 14)),
            "tied" if is_only_aliases else abbreviate_number(parameter_count),
        ]
        if self._statistics is not None:
            return cells + _format_row_statistics(row, self._statistics)
        return [*cells, format_byte_size(nbytes) if nbytes else ""]

    def _format_value(self, name: str) -> str:
        return f"{name} = {_describe_value(self._values[name])}"

    def _format_grouped_values(self) -> list[str]:
        """Format a line for each non-tensor value or, if there are many, for each top-level container of them."""
        groups: dict[str, list[str]] = {}
        for name, value in self._values.items():
            has_own_line = len(self._values) <= _MAX_VALUES or value.tensor_kind
            label = name if has_own_line else name.partition(".")[0]
            groups.setdefault(label, []).append(name)
        return [
            self._format_value(names[0]) if len(names) == 1 else f"{label}: {format_count(len(names), 'value')}"
            for label, names in groups.items()
        ]

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(self.text(120))


def _format_row_statistics(row: TreeRow, statistics_by_name: Mapping[str, Statistics]) -> list[str]:
    if row.is_expanded and row.children:
        return [""] * len(_STATISTICS_HEADINGS)
    total = combine_statistics(statistics_by_name[name] for name in row.names if name in statistics_by_name)
    non_finite = f"{total.nan:,}/{total.inf:,}" if total.nan or total.inf else "-"
    if not total.count:
        return [non_finite if heading == "NaN/inf" else "" for heading in _STATISTICS_HEADINGS]
    numbers = [f"{value:.2g}" for value in (total.mean, total.std, total.min, total.max)]
    return [*numbers, f"{total.zeros / total.count:.0%}", non_finite, _format_histogram(total.histogram.counts)]


def _format_histogram(counts: Sequence[int]) -> str:
    """Format a bar for each bin. Only an empty bin is blank, so that a single outlier is visible."""
    bars = " " + SPARKLINE_BARS
    return "".join(bars[math.ceil(len(SPARKLINE_BARS) * count / max(counts))] for count in counts)


def _omit_optional_columns(cells: list[list[str]], width: int) -> list[list[str]]:
    """Return the table `cells` without as many of `_OPTIONAL_HEADINGS` as it takes to fit `width`."""
    columns = {column[0]: column for column in zip(*cells, strict=True)}
    for heading in _OPTIONAL_HEADINGS:
        name_width, *other_widths = (max(map(len, column)) for column in columns.values())
        if min(name_width, _MIN_NAME_WIDTH) + sum(other_widths) + 2 * len(other_widths) > width:
            del columns[heading]
    return [list(row) for row in zip(*columns.values(), strict=True)]


def _format_row_shapes(row: TreeRow, main_dtype: str) -> str:
    """Format the shape column of `row`. A dtype is shown only if it differs from `main_dtype`."""
    if row.spec is not None:
        dtype, shape = row.spec
        return _format_shape(shape) if dtype == main_dtype else f"{_format_shape(shape)} {dtype}"
    if row.is_expanded:
        return ""
    if not row.is_small_module:
        return f"... {format_count(len(row.names), 'tensor')}"
    descriptions = []
    for child in sorted(row.children, key=lambda child: child.label != "weight"):
        prefix = "" if child.label == "weight" else f"{child.label} "
        descriptions.append(prefix + _format_row_shapes(child, main_dtype))
    if len(descriptions) <= 2:
        return ", ".join(descriptions)
    return f"{descriptions[0]}, and {len(descriptions) - 1} more"


def _format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _describe_value(value: ValueEntry) -> str:
    if value.tensor_kind:
        return f"<{value.tensor_kind} tensor{'' if value.shape is None else ' ' + _format_shape(value.shape)}>"
    return describe_node(value.node)
