"""The internal exception of optimizer propagation."""


class OptimizerPropagationError(Exception):
    """An edit cannot be applied to an optimizer.

    The argument is a clause that states the cause. `OptimizerPropagator` adds the optimizer's name and the advice, and
    raises a `SurgeryError`.
    """
