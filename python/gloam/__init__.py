"""Inference for the GLM mixture-of-experts models: a thin layer over gloam.h.

with gloam.Model("model.gguf") as model:
    for piece in model.chat([{"role": "user", "content": "Hello!"}]):
        print(piece.text, end="")
"""

from __future__ import annotations

import json
import os
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_void_p, pointer
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from . import _library as c
from ._library import Error, library

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Completion", "Error", "Message", "Model", "Options", "Piece", "Prompt"]
__version__: str = library.gloam_version().decode()

Prompt = str | Sequence[int]
"""Token ids, or a raw text in which special tokens are parsed."""


class _TextMessage(TypedDict):
    role: str  # "system", "user" or "assistant"
    content: str


class Message(_TextMessage, total=False):
    images: Sequence[bytes | str | os.PathLike[str]]  # files or their paths; they precede the text


class _ChatPrompt(list[int]):
    """Token ids whose images stay open for as long as this list exists."""


class Options(TypedDict, total=False):
    """The options of a request. As in gloam.h, zero is each one's default."""

    max_tokens: int  # 0 is until the context is full
    temperature: float  # 0 is greedy
    top_p: float
    min_p: float
    top_k: int
    seed: int  # the same seed gives the same text
    stop: str | Sequence[str]
    json_schema: Mapping[str, Any] | str
    grammar: str  # in GBNF
    cache_salt: str


@dataclass(frozen=True)
class Piece:
    """More of an answer, or of its reasoning. The last has no text, and says why it ended."""

    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    finish_reason: str  # "stop", "stop_string", "length" or "context"
    tokens: list[int]  # with any stop token
    n_cached: int  # tokens of the prompt that were reused


@dataclass(frozen=True)
class _Event:
    """A copy of a gloam_event, which lasts only until the engine's next call."""

    kind: int
    text: bytes
    finish: str
    status: int
    tokens: list[int]
    n_cached: int


def _request_options(
    *,
    max_tokens: int = 0,
    temperature: float = 0,
    top_p: float = 0,
    min_p: float = 0,
    top_k: int = 0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    json_schema: Mapping[str, Any] | str | None = None,
    grammar: str | None = None,
    cache_salt: str | None = None,
) -> c.gloam_request_options:
    sampling = c.make_options(
        c.gloam_sampling_options,
        seed=seed,
        temperature=temperature,
        top_p=top_p,
        min_p=min_p,
        top_k=top_k,
    )
    stops = [c.c_string(text) for text in ([stop] if isinstance(stop, str) else stop)]
    return c.make_options(
        c.gloam_request_options,
        sampling=pointer(sampling),
        max_tokens=max_tokens,
        stop_strings=(c_char_p * len(stops))(*stops),
        n_stop_strings=len(stops),
        json_schema=json.dumps(dict(json_schema))
        if isinstance(json_schema, Mapping)
        else json_schema,
        grammar=grammar,
        cache_salt=cache_salt,
    )


class Model:
    """A GGUF file loaded on a back end, with the options of gloam_engine_options.

    Up to `n_sequences` requests run in one batch, whether they come from a list of prompts, from
    several streams or from several threads.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        cache_type: str | None = None,
        n_threads: int = 0,
        context: int = 0,
        n_sequences: int = 8,
        drafts: bool = True,
        draft_path: str | os.PathLike[str] | None = None,
        mmproj_path: str | os.PathLike[str] | None = None,
        vision: bool = True,
        vram_bytes: int = 0,
        ram_bytes: int = 0,
        fixed_placement: bool = False,
    ) -> None:
        self._model, self._engine = c_void_p(), c_void_p()
        self._lock = threading.Lock()
        self._unread: dict[int, deque[_Event]] = {}  # by request
        # The collector may end a stream in the middle of any call, so requests are closed later.
        self._finished: list[int] = []
        self._images: set[int] = set()
        self._unused_images: list[list[int]] = []
        files = c.make_options(
            c.gloam_model_options,
            draft_path=draft_path and os.fsencode(draft_path),
            mmproj_path=mmproj_path and os.fsencode(mmproj_path),
            no_mmproj=not vision,
        )
        settings = c.make_options(
            c.gloam_engine_options,
            backend=backend,
            cache_type=cache_type,
            n_threads=n_threads,
            context=context,
            n_sequences=n_sequences,
            no_drafts=not drafts,
            vram_bytes=vram_bytes,
            ram_bytes=ram_bytes,
            fixed_placement=fixed_placement,
        )
        c.call("gloam_model_open", byref(self._model), c.c_string(os.fsencode(path)), byref(files))
        c.call("gloam_engine_open", byref(self._engine), self._model, byref(settings))
        info = library.gloam_engine_describe(self._engine).contents
        self.backend: str = info.backend.decode()
        self.no_gpu_reason: str = info.no_gpu_reason.decode(errors="replace")
        self.context: int = info.context

    def close(self) -> None:
        with self._lock:
            while self._unread:
                library.gloam_request_close(self._unread.popitem()[0])
            while self._images:
                library.gloam_image_close(self._images.pop())
            library.gloam_engine_close(self._engine)
            library.gloam_model_close(self._model)
            self._model, self._engine = c_void_p(), c_void_p()

    def __del__(self) -> None:
        if hasattr(self, "_unread"):  # Arguments that do not fit never get as far as __init__.
            self.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def tokenize(self, text: str, *, parse_special: bool = False) -> list[int]:
        encoded = text.encode()
        return self._tokens("gloam_tokenize", encoded, len(encoded), parse_special)

    def chat_prompt(self, messages: Sequence[Message], *, thinking: bool = True) -> list[int]:
        """The prompt for the assistant's next turn. No message's text becomes a special token.

        An image is a run of negative ids, which mean it only while the returned list exists.
        """
        if unknown := {key for one in messages for key in one} - {"role", "content", "images"}:
            raise ValueError(f"a message has a role, content and images, not {sorted(unknown)}")
        prompt, images = _ChatPrompt(), list[int]()
        weakref.finalize(prompt, self._unused_images.append, images)
        placed = []
        for index, message in enumerate(messages):
            for file in message.get("images", ()):
                images.append(self._open_image(file))
                placed.append(c.gloam_chat_image(images[-1], index, 0))
        pairs = [(c.c_string(one["role"]), c.c_string(one["content"])) for one in messages]
        options = c.make_options(
            c.gloam_chat_options,
            no_thinking=not thinking,
            images=(c.gloam_chat_image * len(placed))(*placed),
            n_images=len(placed),
        )
        listed = (c.gloam_message * len(pairs))(*(c.gloam_message(*pair) for pair in pairs))
        prompt += self._tokens("gloam_chat_prompt", listed, len(pairs), byref(options))
        return prompt

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> list[Completion]:
        """The prompts run together, and share what they have in common."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts")
        with self._submitted(prompts, options) as requests:
            return [self._completion(request) for request in requests]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Piece, None, None]:
        """Closing or dropping the generator cancels its request."""
        with self._submitted([prompt], options) as (request,):
            for event in self._events(request):
                if event.kind == c.EVENT_TEXT:
                    yield Piece(text=event.text.decode())
                elif event.kind == c.EVENT_REASONING:
                    yield Piece(reasoning=event.text.decode())
                elif event.kind == c.EVENT_END:
                    yield Piece(finish_reason=event.finish)

    def chat(
        self, messages: Sequence[Message], *, thinking: bool = True, **options: Unpack[Options]
    ) -> Generator[Piece, None, None]:
        """Streams the assistant's next turn."""
        return self.stream(self.chat_prompt(messages, thinking=thinking), **options)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """One thread at a time may use an engine."""
        with self._lock:
            if not self._engine:
                raise ValueError("the model is closed")
            while self._finished:
                request = self._finished.pop()
                del self._unread[request]
                library.gloam_request_close(request)
            while self._unused_images:
                for image in self._unused_images.pop():
                    self._images.remove(image)
                    library.gloam_image_close(image)
            yield

    def _open_image(self, file: bytes | str | os.PathLike[str]) -> int:
        data, image = file if isinstance(file, bytes) else Path(file).read_bytes(), c_void_p()
        with self._turn():
            c.call("gloam_image_open", byref(image), self._engine, data, len(data))
            assert image.value
            self._images.add(image.value)
        return image.value

    def _tokens(self, function: str, *arguments: object) -> list[int]:
        tokens = c.gloam_tokens()
        try:
            with self._turn():
                c.call(function, byref(tokens), self._model, *arguments)
            return list(tokens.ids[: tokens.count])
        finally:
            library.gloam_tokens_free(byref(tokens))

    def _submit(self, prompt: Prompt, options: c.gloam_request_options) -> int:
        if isinstance(prompt, str):
            encoded = prompt.encode()
            prompt = self._tokens("gloam_text_prompt", encoded, len(encoded))
        ids, request = array("i", list(prompt)), c_void_p()
        with self._turn():
            c.call(
                "gloam_request_submit",
                byref(request),
                self._engine,
                *ids.buffer_info(),
                byref(options),
            )
            assert request.value
            self._unread[request.value] = deque()
        return request.value

    @contextmanager
    def _submitted(self, prompts: Iterable[Prompt], options: Options) -> Iterator[list[int]]:
        settings = _request_options(**options)
        requests: list[int] = []
        try:
            for prompt in prompts:
                requests.append(self._submit(prompt, settings))
            yield requests
        finally:
            self._finished.extend(requests)

    def _step(self) -> None:
        """Runs the engine until any request has an event, and keeps that for its reader."""
        found = POINTER(c.gloam_event)()
        c.call("gloam_engine_next_event", byref(found), self._engine)
        event = found.contents
        tokens = event.tokens[: event.n_tokens] if event.kind == c.EVENT_END else []
        finish = c.FINISH_NAMES[event.finish]
        self._unread[event.request].append(
            _Event(
                event.kind, event.text[: event.length], finish, event.status, tokens, event.n_cached
            )
        )

    def _events(self, request: int) -> Iterator[_Event]:
        while True:
            with self._turn():
                if not self._unread[request]:
                    self._step()
                    continue
                event = self._unread[request].popleft()
            c.check(event.status, event.text)
            yield event
            if event.kind == c.EVENT_END:
                return

    def _completion(self, request: int) -> Completion:
        *events, end = self._events(request)
        text, reasoning = (
            b"".join(event.text for event in events if event.kind == kind).decode()
            for kind in (c.EVENT_TEXT, c.EVENT_REASONING)
        )
        return Completion(text, reasoning, end.finish, end.tokens, end.n_cached)
