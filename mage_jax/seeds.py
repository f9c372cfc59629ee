"""Randomness as a pure function of where it is used, so that resuming saves none of it."""

import hashlib


def derive(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and is the same in every process and version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def uniform(seed: int, index: int, shift: float = 0) -> float:
    """Draw number `index` of the stream `seed`, plus `shift` modulo 1. It is exact in float32."""
    return ((derive(seed, index) >> 39) + int(shift * 2**24)) % 2**24 / 2**24
