"""The keys of a snapshot's recorded training state. Their values are part of the store format, and must not change."""

from typing import Final

# The dict that `Snapshot.get_training_state` returns
OPTIMIZER_RECORDS: Final = "optimizers"
MEMBER_RECORDS: Final = "also"  # empty in a partial snapshot
WEIGHT_COPIES: Final = "weight_copies"  # empty in a complete snapshot
RANDOM_GENERATORS: Final = "generators"
MERGED_ADAPTERS: Final = "merged"

# The record of one layer of an optimizer
STATE_DICT: Final = "state_dict"  # each state tensor is replaced by None
STATE_TENSOR_KEYS: Final = "moments"  # by parameter index, the keys of its state tensors
TENSOR_SUBCLASSES: Final = "packed"  # by stored key, how to rebuild a tensor subclass from its inner tensors
PARAMETER_NAMES: Final = "names"
PARAMETER_DTYPES: Final = "dtypes"

# Additional keys in the record of an optimizer's innermost layer
OPTIMIZER_CLASS: Final = "class"
WRAPPER_RECORDS: Final = "around"  # the records of the other layers, innermost first
WORLD_SIZE: Final = "ranks"  # None unless the optimizer shards its parameters across ranks

# An additional key in the `STATE_DICT` of a wrapper: its int and bool attributes
WRAPPER_COUNTERS: Final = "counters"

# The recorded state of a dict in `also`
DICT_VALUES: Final = "values"
NESTED_MEMBERS: Final = "members"

# In `Snapshot.optimizer_state`, the key of a master weight is this prefix and the name of its parameter.
MASTER_WEIGHT_PREFIX: Final = "master."
