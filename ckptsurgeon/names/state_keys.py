"""Classifies the keys of an optimizer's per-parameter state, for both live and saved optimizers."""

import re

_WEIGHT_COPY = re.compile(
    r".*(slow_(?!mom)|master|fp32).*|(cached|backup|lookahead)_params|(mov_avg|prev)_param|param_buffer|shadow|ema"
    r"|z|p0|x0|x_k|ax|old_p"
)
_MOMENT = re.compile(
    r".*(exp_avg|exp_mov_avg|_mom|momentum|variance|_sum|grad).*|square_avg|acc_delta|exp_inf|prev|sum|state[12]"
    r"|(row|col)_var|(compensation|kahan).*|[smv]"
)


def is_weight_copy(key: object) -> bool:
    """Whether the state under `key` is a copy of the weights that later steps use, such as Lookahead's."""
    return _WEIGHT_COPY.fullmatch(str(key)) is not None


def is_moment_key(key: object) -> bool:
    """Whether the state under `key` is a statistic of the gradients, whose initial value is zero."""
    return _MOMENT.fullmatch(str(key)) is not None
