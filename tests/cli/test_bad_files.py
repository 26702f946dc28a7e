"""A model that cannot be run gives exit status 1 and a message that names the cause."""

import struct

import pytest
from data import FLASH, HELDOUT

GOOD = FLASH.read_bytes()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)


def after(name):
    """The offset of what follows a key, or a tensor's name."""
    spelt = struct.pack("<Q", len(name)) + name.encode()
    return GOOD.index(spelt) + len(spelt)


def patched(offset, layout, value):
    data = bytearray(GOOD)
    struct.pack_into(layout, data, offset, value)
    return data


def data_offset(tensor):
    """Walks the table of tensors, which starts with the output matrix."""
    at, offsets = after("output.weight") - len("output.weight") - 8, {}
    for _ in range(struct.unpack_from("<Q", GOOD, 8)[0]):
        (length,) = struct.unpack_from("<Q", GOOD, at)
        name, n_dims = struct.unpack_from(f"<{length}sI", GOOD, at + 8)
        at += 8 + length + 4 + 8 * n_dims + 4 + 8
        offsets[name.decode()] = struct.unpack_from("<Q", GOOD, at - 8)[0]
    return -(-at // 32) * 32 + offsets[tensor]


# A value follows its type; a string's text, its length too; a list's items, their type and count.
VALUE, TEXT, ITEMS = 4, 12, 16
FAULTS = {
    "empty": (lambda: b"", "empty"),
    "cut in the header": (lambda: GOOD[:3000], "cut off"),
    "cut in the weights": (lambda: GOOD[:-1000], "cut off"),
    "not GGUF": (lambda: b"<!DOCTYPE html>" * 9, "not a GGUF"),
    "LFS pointer": (lambda: LFS_POINTER, "LFS"),
    "huge count": (lambda: patched(8, "<Q", 1 << 60), "tensors"),
    "architecture": (
        lambda: patched(after("general.architecture") + TEXT, "9s", b"starcoder"),
        "starcoder",
    ),
    "tensor type": (lambda: patched(after("output.weight") + 4 + 16, "<I", 35), "output.weight"),
    "wrong width": (
        lambda: patched(after("deepseek2.embedding_length") + VALUE, "<I", 512),
        "512",
    ),
    "missing tensor": (
        lambda: GOOD.replace(b"blk.1.attn_norm.weight", b"blk.1.attn_xxxx.weight"),
        "blk.1.attn_norm.weight",
    ),
    "tokenizer": (lambda: patched(after("tokenizer.ggml.model") + TEXT, "4s", b"bert"), "bert"),
    "pre-tokenizer": (lambda: patched(after("tokenizer.ggml.pre") + TEXT, "4s", b"jais"), "jais"),
    "token": (lambda: patched(after("tokenizer.ggml.tokens") + ITEMS + 8, "B", 1), "token 0"),
    "merge": (lambda: patched(after("tokenizer.ggml.merges") + ITEMS + 8, "B", 32), "merges"),
    "stop token": (
        lambda: patched(after("tokenizer.ggml.eos_token_id") + VALUE, "<I", 9999),
        "eos_token_id",
    ),
    "NaN in a norm": (
        lambda: patched(data_offset("output_norm.weight"), "<f", float("nan")),
        "output_norm.weight",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused(gloam, tmp_path, fault):
    make, words = FAULTS[fault]
    path = tmp_path / "model.gguf"
    path.write_bytes(make())
    message = gloam.complaint("run", path, "-p", "Hi", "-n", 1)
    assert str(path) in message
    assert words in message.replace(str(path), "")


def test_a_missing_file_is_named(gloam):
    assert "absent.gguf: No such file" in gloam.complaint("info", "absent.gguf")


@pytest.mark.parametrize("backend", ["ref", "cpu"])
@pytest.mark.parametrize(
    "command",
    [("run", "-p", "Hi"), ("perplexity", "-f", HELDOUT, "-c", 8, "--chunks", 1)],
    ids=["run", "perplexity"],
)
def test_a_nan_in_a_quantised_weight_is_reported(gloam, tmp_path, backend, command):
    path = tmp_path / "model.gguf"
    path.write_bytes(patched(data_offset("blk.0.ffn_up.weight"), "<e", float("nan")))
    assert "NaN" in gloam.complaint(*command, "-m", path, "--backend", backend)
