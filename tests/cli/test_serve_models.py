"""`gloam serve` without a model."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

from data import DSA, FLASH, GREETING
from serving import CHAT, MESSAGES, Server, await_true, user
from test_list import plant

A, B, BROKEN = "glm-4.7-flash:Q4_K_M", "hf:o/dsa:Q4_K_M", "hf:o/dsa:Q8_0"


def test_models_take_turns_and_no_request_fails(gloam, cache, tmp_path):
    plant(cache / "hub/models--unsloth--GLM-4.7-Flash-GGUF", "m-Q4_K_M.gguf", FLASH.read_bytes())
    with Server(gloam, tmp_path, None, "-c", 4096, "-np", 2) as server:

        def states():
            return {m["id"]: m["status"]["value"] for m in server.json("/v1/models")["data"]}

        def events():
            return re.findall(r"gloam: (\w*loading) (\S+)", server.log())

        assert states() == {A: "unloaded"}
        assert server.json("/health") == {"status": "ok"} and server.metric("pages") == 0
        assert server.chat("Hello!")["content"] == GREETING

        plant(cache / "hub/models--o--dsa", "m-Q4_K_M.gguf", DSA.read_bytes())
        plant(cache / "hub/models--o--dsa", "m-Q8_0.gguf", b"no model")
        assert states() == {A: "loaded", B: "unloaded", BROKEN: "unloaded"}
        assert server.json("/v1/models/glm-4.7-flash")["max_model_len"] == 4096
        hello = {"messages": [user("Hello!")], "max_tokens": 80}
        assert B in server.fetch(CHAT, hello, status=400)
        for name in ("glm-5.2", str(FLASH)):
            assert "not_found" in server.fetch(MESSAGES, hello | {"model": name}, status=404)

        long = hello | {"model": A, "max_tokens": 500, "ignore_eos": True}
        with contextlib.closing(server.send(CHAT, long)) as running, ThreadPoolExecutor() as pool:
            await_true(lambda: server.metric("generated_tokens_total") > 80)
            names = ["hf:o/dsa", "glm-4.7-flash", B, A]
            answers = pool.map(lambda name: server.chat("Hello!", model=name)["content"], names)
            assert json.load(running.getresponse())["usage"]["completion_tokens"] == 500
            assert list(answers) == [GREETING] * 4
        assert events()[:3] == [("loading", A), ("unloading", A), ("loading", B)]

        assert "cannot load" in server.fetch(CHAT, hello | {"model": BROKEN}, status=500)
        assert server.chat("Hello!", model=A)["cached_tokens"] > 0
        assert server.json(f"/props?model={B}")["model_alias"] == B
