"""`history`: the public call over `views.history`."""

from ckptsurgeon.api.runs.sources import RunSources, find_run
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.views.history.measurement import measure_run
from ckptsurgeon.views.history.result import History


def history(sources: RunSources, *, only: Selector | None = None, exclude: Selector | None = None) -> History:
    """Measure each layer's norm and step size over a run, and find the first NaN and the first jump.

    A jump is a step of at least 1% of a layer's norm, and at least 6 times what its nearby steps and the other layers
    predict. Buffers and scalars are only checked for NaN and inf. Optimizer state is skipped unless `only` selects it.

    Args:
        sources: A `SnapshotManager`, the path of a store, a directory of numbered checkpoints, or a list of checkpoints
            in any form that `open` accepts. They are sorted by the steps in their names or contents. A list without
            steps keeps its order.
        only: A selector for the names to measure. By default, all.
        exclude: A selector for names to exclude.

    Returns:
        A `History`, which prints as a table and has `norms`, `step_sizes`, `anomalies`, `to_dict()` and `plot(path)`.

    Raises:
        SurgeryError: There are fewer than two checkpoints, their order is ambiguous, one cannot be read, or a selector
            matches nothing.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> snapshots = cs.SnapshotManager(model)
        >>> _ = snapshots.take("step-10")
        >>> model[1].bias.data[0] = torch.nan
        >>> _ = snapshots.take("step-20")
        >>> anomaly = cs.history(snapshots).anomalies[0]
        >>> anomaly.kind, anomaly.layer, anomaly.step, anomaly.previous
        ('nan', '1', 20, 'step-10')
    """
    run = find_run(sources)
    return History(run, measure_run(run, only, exclude))
