"""Finding a run's checkpoints and their order, for `history` and `average`.

`find_run` in `sources` is the entry point. `directory` lists a run's files, `names` parses the steps in their names,
and `ordering` sorts by those steps or by the steps that the checkpoints record.
"""
