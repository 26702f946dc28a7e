"""The files that the tests read."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
FLASH = ROOT / "models/tiny-flash-q4_k_m.gguf"
DSA = DATA / "tiny-dsa-q4_k_m.gguf"
NEXT = DATA / "tiny-next"
HELDOUT = DATA / "heldout.txt"

GREETING = (
    "Hello! I am a tiny model. I can tell a story, repeat a passage, remember a passkey and call a "
    "tool."
)


def read_json(name):
    return json.loads((DATA / name).read_bytes())


def golden(model, name):
    cases = read_json(f"goldens/{model.stem}.json")["greedy"]
    return next(case for case in cases if case["name"] == name)
