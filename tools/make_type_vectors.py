#!/usr/bin/env python3
"""Writes tests/data/table-vectors.gguf: random blocks of ik_llama.cpp's types and of NVFP4, with a
checksum of the values that each one's own project decodes them to.

    make_type_vectors.py LIBGGML OUT     # LIBGGML is ik_llama.cpp's shared library
"""

import ctypes
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

NVFP4, IQ6_K, BF16_R16, MXFP4_R8 = 40, 141, 230, 353
PLAIN = [133, *range(137, 142), 144, 145, 146, *range(152, 159)]
INTERLEAVED = [202, 206, 208, *range(210, 215), *range(216, 224), 230, 233]
INTERLEAVED += [*range(337, 341), 344, 352, 353, 399]
WITH_MINIMUMS = {210, 212, 213}
# Its products multiply these types' row scales by a gain, which its row decoders leave out.
GAINS = {153: 1.05, 154: 1.01}


class InitParameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Library:
    def __init__(self, path: str) -> None:
        self.calls = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        self.calls.ggml_type_name.restype = ctypes.c_char_p
        self.calls.ggml_init(InitParameters(1 << 20))  # It fills the table of F16 values.

    def name(self, type_id: int) -> str:
        return str(self.calls.ggml_type_name(type_id).decode()).upper()

    def row_bytes(self, type_id: int, n: int) -> int:
        return int(self.calls.ggml_row_size(type_id, ctypes.c_int64(n)))

    def decode(self, type_id: int, rows: Bytes, n: int) -> Floats:
        values = np.empty(n, np.float32)
        call = getattr(self.calls, "dequantize_row_" + self.name(type_id).lower())
        call(rows.ctypes, values.ctypes, ctypes.c_int64(n))
        return values


def decode_iq6_k(library: Library, rows: Bytes, n: int) -> Floats:
    """Its products use a table of whole levels, which its row decoder leaves unrounded."""
    blocks = rows.reshape(n // 256, -1).copy()
    scales = blocks[:, :2].view(np.float16).astype(np.float32) * blocks[:, 4:20].view(np.int8)
    blocks[:, :2], blocks[:, 4:20] = np.array([1], np.float16).view(np.uint8), 1
    levels = np.rint(library.decode(IQ6_K, blocks, n))
    return np.asarray(levels * np.repeat(scales, 16), np.float32)


def random_group(
    library: Library, rng: np.random.Generator, type_id: int, n: int, n_rows: int
) -> tuple[Bytes, Floats]:
    """Rows that are interleaved with each other, or a single plain one, and their values."""
    rows = rng.integers(0, 256, n_rows * library.row_bytes(type_id, n), np.uint8)
    if type_id == BF16_R16:
        values = (rng.integers(0x3000, 0x4000, n_rows * n, np.uint32) << 16).view(np.float32)
        library.calls.repack_f32_bf16_r16(
            values.ctypes, rows.ctypes, ctypes.c_int64(n_rows), ctypes.c_int64(n)
        )
        return rows, values
    if type_id == MXFP4_R8:  # Its decoder overruns, so the values come from its plain twin's.
        values, plain = rng.normal(0, 1, n_rows * n).astype(np.float32), rows.copy()
        shape = ctypes.c_int64(n_rows), ctypes.c_int64(n)
        library.calls.quantize_mxfp4_r8(values.ctypes, rows.ctypes, *shape, None, None)
        library.calls.quantize_mxfp4(values.ctypes, plain.ctypes, *shape, None, None)
        return rows, library.decode(gguf.GGMLQuantizationType.MXFP4, plain, n_rows * n)
    scale_bytes = library.row_bytes(type_id, 0)
    blocks = rows.reshape(1 if scale_bytes else n // library.calls.ggml_blck_size(type_id), -1)
    scales = rng.normal(0, 1e-3, (len(blocks), n_rows * (1 + (type_id in WITH_MINIMUMS))))
    fields = scales.astype(np.float32 if scale_bytes == 4 else np.float16).view(np.uint8)
    blocks[:, : fields.shape[1]] = fields
    if type_id == IQ6_K:
        return rows, decode_iq6_k(library, rows, n)
    given = rows.copy()
    if type_id in GAINS:
        given[:4].view(np.float32)[0] *= np.float32(GAINS[type_id])
    return rows, library.decode(type_id, given, n_rows * n)


def checksum(values: Floats) -> int:
    bits = (values.ravel() + np.float32(0)).view(np.uint32).astype(np.uint64)
    return int((bits * (2 * np.arange(bits.size, dtype=np.uint64) + 1)).sum()) % 2**63


def text(name: str) -> bytes:
    return struct.pack("<Q", len(name)) + name.encode()


def main() -> None:
    library, rng = Library(sys.argv[1]), np.random.default_rng(0)
    nvfp4 = rng.integers(0, 256, (32, 36), np.uint8)
    nvfp4[:, :4] = rng.permutation(128).reshape(32, 4)  # every scale
    nvfp4_values = gguf.dequantize(nvfp4, gguf.GGMLQuantizationType.NVFP4)
    tensors = [("NVFP4", NVFP4, 512, 4, nvfp4.tobytes(), checksum(nvfp4_values))]
    for type_id in PLAIN + INTERLEAVED:
        name = library.name(type_id)
        n_rows, n_groups = (1, 4) if type_id in PLAIN else (int(name.split("_R")[1]), 2)
        n = 64 if n_rows > 1 and library.calls.ggml_blck_size(type_id) <= 32 else 512
        n = 512 if name == "IQ1_S_R4" else n
        groups = [random_group(library, rng, type_id, n, n_rows) for _ in range(n_groups)]
        rows, values = (np.concatenate(parts) for parts in zip(*groups, strict=True))
        tensors.append((name, type_id, n, n_rows * n_groups, rows.tobytes(), checksum(values)))

    keys, places, data = b"", b"", b""
    for name, type_id, n, n_rows, blocks, total in tensors:
        keys += text(name) + struct.pack("<IQ", gguf.GGUFValueType.UINT64, total)
        places += text(name) + struct.pack("<IQQIQ", 2, n, n_rows, type_id, len(data))
        data += blocks + bytes(-len(blocks) % 32)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(tensors)) + keys + places
    Path(sys.argv[2]).write_bytes(header + bytes(-len(header) % 32) + data)


if __name__ == "__main__":
    main()
