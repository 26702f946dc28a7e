"""Random weights, written straight into GGUF blocks.

They have zero mean and a spread of gain / sqrt(fan_in). Embeddings have unit spread and each
sublayer adds only a fraction of that, so the residual stream stays small and token-specific at
any depth, and the routers spread tokens over all experts.
"""

import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shapes import BF16, F32, Q2_K, Q3_K, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, Tensor, Type

Bytes = NDArray[np.uint8]

# Prime, and larger than the vocabulary, so that no two rows of a matrix are the same.
POOL_BLOCKS = 262_147


def rms(values: NDArray[np.generic]) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def random_blocks(kind: Type, spread: float, rng: np.random.Generator) -> Bytes:
    """POOL_BLOCKS valid blocks whose weights have zero mean and the given spread."""
    n = POOL_BLOCKS
    if kind == BF16:
        upper_halves = rng.normal(0, spread, n).astype("<f4").view("<u2")[1::2]
        return np.frombuffer(upper_halves.tobytes(), np.uint8)
    blocks = np.frombuffer(bytearray(rng.bytes(n * kind.size)), np.uint8).reshape(n, kind.size)
    jitter = rng.uniform(0.8, 1.2, n)
    signed_jitter = jitter * rng.choice((-1.0, 1.0), n)

    def put_half(offset: int, values: NDArray[np.float64]) -> None:
        blocks[:, offset : offset + 2] = values.astype("<f2").view(np.uint8).reshape(n, 2)

    def levels(low: int, high: int) -> float:
        return rms(np.arange(low, high))

    def scales_and_mins(low: int, high: int, count: int) -> tuple[Bytes, Bytes]:
        """Each minimum is within one step of its scale, which centres the sub-block."""
        scales = rng.integers(low, high, (n, count), dtype=np.uint8)
        return scales, scales + rng.integers(0, 3, (n, count), dtype=np.uint8) - np.uint8(1)

    if kind == Q4_0:
        put_half(0, signed_jitter * spread / levels(-8, 8))
    elif kind == Q5_0:
        put_half(0, signed_jitter * spread / levels(-16, 16))
    elif kind == Q8_0:
        quants = blocks[:, 2:]
        quants[quants == 0x80] = 0  # quantisers never write -128, and kernels rely on that
        put_half(0, jitter * spread / levels(-127, 128))
    elif kind == Q2_K:
        scales, mins = scales_and_mins(8, 15, 16)
        blocks[:, :16] = scales | mins << 4
        step = jitter * spread / (rms(scales) * float(np.arange(4).std()))
        put_half(80, step)
        put_half(82, 1.5 * step)
    elif kind == Q3_K:
        put_half(108, signed_jitter * spread / (levels(-32, 32) * levels(-4, 4)))
    elif kind in (Q4_K, Q5_K):
        steps = np.arange(16 if kind == Q4_K else 32)
        scales, mins = scales_and_mins(32, 63, 8)
        blocks[:, 4:8] = scales[:, :4] | scales[:, 4:] >> 4 << 6
        blocks[:, 8:12] = mins[:, :4] | mins[:, 4:] >> 4 << 6
        blocks[:, 12:16] = scales[:, 4:] & 15 | mins[:, 4:] << 4
        step = jitter * spread / (rms(scales) * float(steps.std()))
        put_half(0, step)
        put_half(2, float(steps.mean()) * step)
    elif kind == Q6_K:
        put_half(208, signed_jitter * spread / (levels(-128, 128) * levels(-32, 32)))
    else:
        raise ValueError(f"no random blocks for {kind.name}")
    return blocks.reshape(-1)


def seeded(seed: int, label: str) -> np.random.Generator:
    return np.random.default_rng((seed, zlib.crc32(label.encode())))


def tensor_pieces(t: Tensor, pools: dict[tuple[Type, float], Bytes], seed: int) -> Iterator[Bytes]:
    """A tensor's bytes in order: its pool, repeated from a random starting block."""
    rng = seeded(seed, t.name)
    if t.kind == F32:
        yield rng.normal(t.mean, t.spread, t.weights).astype("<f4").view(np.uint8)
        return
    key = (t.kind, t.spread)
    if key not in pools:
        pools[key] = random_blocks(t.kind, t.spread, seeded(seed, f"{t.kind.name} {t.spread:.4g}"))
    start, left = int(rng.integers(POOL_BLOCKS)) * t.kind.size, t.size
    while left:
        piece = pools[key][start : start + left]
        yield piece
        start, left = 0, left - piece.size
