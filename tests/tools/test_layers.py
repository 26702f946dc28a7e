import pytest

from layers import violations


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ('"engine/engine.h"', "model may not include from engine"),
        ("<engine/engine.h>", "model may not include from engine"),
        ('"../engine/engine.h"', "name ../engine/engine.h by its path from src/"),
        ('"backend/cuda/warp.cuh"', "backend/cuda/warp.cuh is private to backend/cuda/"),
    ],
)
def test_only_a_forbidden_include_is_reported(tmp_path, header, reason):
    headers = ["<stdio.h>", '"base/error.h"', '"model/a.h"', header]
    (tmp_path / "model").mkdir()
    (tmp_path / "model/a.c").write_text("".join(f"#include {h}\n" for h in headers))
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/engine.h").touch()
    (tmp_path / "backend").mkdir()
    (tmp_path / "backend/backend.h").touch()
    assert list(violations(tmp_path)) == [f"{tmp_path}/model/a.c:4: {reason}"]


def test_a_new_folder_needs_a_place_in_the_order(tmp_path):
    (tmp_path / "extras").mkdir()
    (tmp_path / "extras/a.c").touch()
    assert "extras is not in the list of layers" in next(violations(tmp_path))


def test_calls_to_the_system_and_circles_are_reported_too(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.h").write_text('#include "base/b.h"\n#include <unistd.h>\n')
    (tmp_path / "base/b.h").write_text('#include "base/a.h"\n')
    call, circle = violations(tmp_path)
    assert "only base/os/ may include unistd.h" in call and circle.startswith("a circle")


def test_only_the_model_and_its_converter_know_the_family(tmp_path):
    for folder in ("model", "convert", "runtime"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.c").write_text("/* A family. */\nbool b = c->family->is_hybrid;\n")
    (found,) = violations(tmp_path)
    assert found.startswith(f"{tmp_path}/runtime/a.c:2: only model/ and convert/")
