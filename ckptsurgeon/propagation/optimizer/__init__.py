"""Applies the edits of a checkpoint's weights to its saved optimizers.

The steps, in order:

1. `parameters` lists the model's parameters before and after the edits.
2. `parameter_mapping` relates those input and output parameters through the change records.
3. `alignment` matches the optimizer's parameters to the input parameters.
4. `regrouping` computes the new parameter groups, and `parameter_state` the state of each member.
5. `rewriting` stores the result in the index.

`propagator` runs these steps for one optimizer.
"""
