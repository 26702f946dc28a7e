"""The declarations of gloam.h, for ctypes. The wheel has the library beside this file."""

import ctypes
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any, TypeVar

EVENT_TEXT, EVENT_REASONING, EVENT_END = range(3)
FINISH_NAMES = dict(enumerate(["none", "stop", "stop_string", "length", "context", "error"]))
STATUS_NAMES = dict(
    enumerate("ok input unsupported io memory context device numeric cancelled".split())
)


class gloam_error(Structure):
    _fields_ = [("message", c_char * 1024)]


class gloam_model_options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("draft_path", c_char_p),
        ("mmproj_path", c_char_p),
        ("no_mmproj", c_bool),
    ]


class gloam_tokens(Structure):
    _fields_ = [("ids", POINTER(c_int32)), ("count", c_size_t), ("capacity", c_size_t)]


class gloam_message(Structure):
    _fields_ = [("role", c_char_p), ("content", c_char_p)]


class gloam_chat_image(Structure):
    _fields_ = [("image", c_void_p), ("message", c_size_t), ("offset", c_size_t)]


class gloam_chat_options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("no_thinking", c_bool),
        ("images", POINTER(gloam_chat_image)),
        ("n_images", c_size_t),
    ]


class gloam_engine_options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("backend", c_char_p),
        ("cache_type", c_char_p),
        ("n_threads", c_int32),
        ("context", c_int32),
        ("n_sequences", c_int32),
        ("no_drafts", c_bool),
        ("vram_bytes", c_uint64),
        ("ram_bytes", c_uint64),
        ("fixed_placement", c_bool),
    ]


class gloam_engine_info(Structure):
    """Only its start, as it is only read."""

    _fields_ = [
        ("backend", c_char_p),
        ("device", c_char_p),
        ("no_gpu_reason", c_char_p),
        ("context", c_int32),
    ]


class gloam_sampling_options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("seed", c_uint64),
        ("temperature", c_float),
        ("top_p", c_float),
        ("min_p", c_float),
        ("top_k", c_int32),
    ]


class gloam_request_options(Structure):
    _fields_ = [
        ("size", c_size_t),
        ("sampling", POINTER(gloam_sampling_options)),
        ("max_tokens", c_int32),
        ("stop_strings", POINTER(c_char_p)),
        ("n_stop_strings", c_size_t),
        ("json_schema", c_char_p),
        ("grammar", c_char_p),
        ("cache_salt", c_char_p),
        ("user", c_void_p),
    ]


class gloam_event(Structure):
    _fields_ = [
        ("kind", c_int),
        ("request", c_void_p),
        ("user", c_void_p),
        ("text", POINTER(c_char)),
        ("length", c_size_t),
        ("tokens", POINTER(c_int32)),
        ("n_tokens", c_size_t),
        ("n_cached", c_size_t),
        ("finish", c_int),
        ("status", c_int),
    ]


# Each function's result, and then its arguments. Any pointer but a text is a c_void_p.
P = c_void_p
SIGNATURES: dict[str, list[Any]] = {
    "gloam_version": [c_char_p],
    "gloam_model_open": [c_int, P, c_char_p, P, P],
    "gloam_model_close": [None, P],
    "gloam_tokens_free": [None, P],
    "gloam_tokenize": [c_int, P, P, c_char_p, c_size_t, c_bool, P],
    "gloam_text_prompt": [c_int, P, P, c_char_p, c_size_t, P],
    "gloam_chat_prompt": [c_int, P, P, P, c_size_t, P, P],
    "gloam_engine_open": [c_int, P, P, P, P],
    "gloam_engine_close": [None, P],
    "gloam_engine_describe": [POINTER(gloam_engine_info), P],
    "gloam_image_open": [c_int, P, P, c_char_p, c_size_t, P],
    "gloam_image_close": [None, P],
    "gloam_request_submit": [c_int, P, P, P, c_size_t, P, P],
    "gloam_request_close": [None, P],
    "gloam_engine_next_event": [c_int, P, P, P],
}

library = ctypes.CDLL(str(Path(__file__).with_name("libgloam.so")))
for name, (result, *arguments) in SIGNATURES.items():
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments


class Error(Exception):
    """A failure of the library. `status` is its kind, such as "input", "io" or "context"."""

    def __init__(self, message: str, status: str = "unknown") -> None:
        super().__init__(message)
        self.status = status


def check(status: int, message: bytes) -> None:
    if status != 0:
        raise Error(message.decode(errors="replace"), STATUS_NAMES.get(status, "unknown"))


def call(name: str, *arguments: object) -> None:
    """Calls a function whose last argument is an error, and raises that."""
    error = gloam_error()
    check(getattr(library, name)(*arguments, ctypes.byref(error)), error.message)


def c_string(text: str | bytes) -> bytes:
    encoded = text if isinstance(text, bytes) else str.encode(text)
    if b"\0" in encoded:
        raise ValueError("embedded null character")
    return encoded


Options = TypeVar("Options", bound=Structure)


def make_options(kind: type[Options], **fields: Any) -> Options:
    """None leaves a field zero, its default. ctypes alone would wrap a large integer round."""
    options = kind(size=ctypes.sizeof(kind))
    texts = {entry[0] for entry in kind._fields_ if entry[1] is c_char_p}
    for field, value in fields.items():
        if value is not None:
            setattr(options, field, c_string(value) if field in texts else value)
        if isinstance(value, int) and getattr(options, field) != value:
            raise OverflowError(f"{field} is out of range: {value}")
    return options
