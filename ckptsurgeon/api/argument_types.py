"""The annotations of public arguments.

Editors complete the `Literal` values, and type checkers reject typos. The command line selects the parser for an
argument by its annotation (`cli.steps.parameters`), so arguments with different syntax have different aliases.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

type NamePrefix = str  # a pattern for the start of a name, such as "layers.{i}.mlp"
type IndexList = str | Sequence[int]  # such as "0,2,5..9"
type LayerIndexLists = Sequence[IndexList] | Mapping[int, IndexList] | Mapping[str, IndexList]
type ShapeSpec = str | Sequence[int]  # such as "8,-1,64"
type SizeSpec = int | str  # such as 50304 or "+2"
type FillScheme = Any  # "mean", or an init scheme

FloatDTypeName = Literal[
    "fp64", "float64", "double",
    "fp32", "float32", "float",
    "fp16", "float16", "half",
    "bf16", "bfloat16",
    "fp8_e4m3", "float8_e4m3fn",
    "fp8_e5m2", "float8_e5m2",
    "fp8_e4m3fnuz", "float8_e4m3fnuz",
    "fp8_e5m2fnuz", "float8_e5m2fnuz",
]  # fmt: skip
MergeMethodName = Literal["linear", "slerp"]
AverageMethodName = Literal["mean", "task-arithmetic", "ties", "dare", "dare-ties"]
