"""The seed of a call, and the seeds derived from it for each tensor or module.

A tensor's values therefore do not depend on which other tensors are selected.
"""

import hashlib
import numbers

lazy import torch

from ckptsurgeon.errors import SurgeryError


class Seed:
    """The user's seed, or else one sampled from torch's global generator, which `torch.manual_seed` determines."""

    def __init__(self, seed: int | None) -> None:
        if seed is not None and not isinstance(seed, numbers.Integral):
            raise SurgeryError(f"The seed must be an integer, not {seed!r}.")
        self.is_explicit = seed is not None
        self.resolved_value: int | None = None if seed is None else int(seed)

    def get_value(self) -> int:
        """Return the seed. It is sampled on first use, so that constant schemes do not import torch."""
        if self.resolved_value is None:
            self.resolved_value = int(torch.randint(1 << 62, (), device="cpu"))
        return self.resolved_value


def derive_seed(seed: int, *names: str) -> int:
    """Hash `seed` and `names` into a new seed. Changing a string that a caller passes changes seeded values."""
    text = "\0".join((str(seed), *names)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
