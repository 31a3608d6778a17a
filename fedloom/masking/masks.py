"""Pairwise masks, which cancel in the sum of a whole cohort and in no other."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

_BLOCK = 2**15  # words, which stay in the cache while every peer's mask is added


@dataclass
class Vector:
    """Words that add up modulo 2^32, and one long number that adds up modulo its own size."""

    words: NDArray[np.uint32]
    number: int
    number_bytes: int

    @classmethod
    def from_bytes(cls, packed: NDArray[np.uint8], words: int) -> Self:
        head, tail = packed[: 4 * words], packed[4 * words :]
        return cls(head.view("<u4").copy(), int.from_bytes(tail.tobytes(), "little"), len(tail))

    def to_bytes(self) -> NDArray[np.uint8]:
        head = self.words.astype("<u4", copy=False).view(np.uint8)
        return np.concatenate([head, np.frombuffer(self.tail(), np.uint8)])

    def tail(self) -> bytes:
        return (self.number & (1 << 8 * self.number_bytes) - 1).to_bytes(
            self.number_bytes, "little"
        )


def add_masks(
    vector: Vector, site: str, key: X25519PrivateKey, round_keys: Mapping[str, str], cohort: str
) -> None:
    """Of each pair, the earlier name adds the pair's stream and the later one subtracts it."""
    peers = [
        (site < peer, _stream(key, theirs, sorted([site, peer]), cohort))
        for peer, theirs in round_keys.items()
        if peer != site
    ]
    zeros, buffer = memoryview(bytes(4 * _BLOCK)), bytearray(4 * _BLOCK + 16)
    mask = np.frombuffer(buffer, "<u4", _BLOCK)
    for start in range(0, len(vector.words), _BLOCK):
        block = vector.words[start : start + _BLOCK]
        for adds, stream in peers:
            stream.update_into(zeros[: block.nbytes], buffer)
            (np.add if adds else np.subtract)(block, mask[: len(block)], out=block)
    for adds, stream in peers:
        number = int.from_bytes(stream.update(bytes(vector.number_bytes)), "little")
        vector.number += number if adds else -number


def added_up(vectors: Iterable[Vector]) -> Vector:
    total = next(rest := iter(vectors))
    for vector in rest:
        total.words += vector.words
        total.number += vector.number
    return total


def _stream(key: X25519PrivateKey, theirs: str, pair: list[str], cohort: str) -> CipherContext:
    secret = key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(theirs)))
    purpose = json.dumps(["fedloom mask", *pair, cohort]).encode()
    derived = HKDF(SHA256(), 32, salt=None, info=purpose).derive(secret)
    return Cipher(algorithms.AES(derived), modes.CTR(bytes(16))).encryptor()  # the key is used once
