"""Writing a file of a directory or an archive in the format in which it was read."""

from functools import partial

from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.torch import legacy_file, zip_file
from ckptsurgeon.formats.torch.graph_writer import GraphPlanner, plan_file_within_limits
from ckptsurgeon.storage.writer import Output
lazy from ckptsurgeon.formats.torch.legacy_writer import plan_legacy_graph, plan_pickle_graph


def get_graph_planner(index: Index) -> GraphPlanner:
    """Return the planner for the format of `index`: torch's zip, unless it is legacy torch or a plain pickle."""
    planners = {legacy_file.FORMAT.name: plan_legacy_graph, legacy_file.PICKLE_FORMAT.name: plan_pickle_graph}
    return planners.get(index.format) or partial(zip_file.plan_graph, metadata=index.metadata)


def plan_file_in_input_format(index: Index) -> Output:
    return plan_file_within_limits(index, get_graph_planner(index))
