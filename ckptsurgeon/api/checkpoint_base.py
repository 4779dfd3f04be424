"""The state that `Checkpoint` shares with its mixins."""

lazy from ckptsurgeon.contents.index import Index


class CheckpointBase:
    """Stores the `Index`. `sources` checks for this class, because importing `Checkpoint` there would be circular."""

    def __init__(self, index: Index, model: object = None) -> None:
        self._index = index
        self._model = model  # the model that was opened, if any. An edit does not retain it
