"""Randomness as a pure function of where it is used, so that resuming saves none of it."""

import dataclasses
import hashlib


@dataclasses.dataclass(frozen=True)
class Shifted:
    """A seed whose uniform numbers are those of `seed`, each plus `shift` modulo 1."""

    seed: int
    shift: float

    def __int__(self) -> int:
        return self.seed


Seed = int | Shifted


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def uniform(seed: Seed, index: int) -> float:
    """Draw number `index` of the stream `seed`, from 0 up to 1. It is exact in float32."""
    offset = int(seed.shift * 2**24) if isinstance(seed, Shifted) else 0
    return ((derive(int(seed), index) >> 39) + offset) % 2**24 / 2**24
