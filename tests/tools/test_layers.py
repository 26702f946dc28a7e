from layers import violations


def test_only_an_include_from_above_is_reported(tmp_path):
    (tmp_path / "quant").mkdir()
    (tmp_path / "quant/a.c").write_text(
        '#include "base/error.h"\n#include "quant/a.h"\n#include "engine/engine.h"\n'
    )
    assert list(violations(tmp_path)) == [
        f"{tmp_path}/quant/a.c:3: quant may not include from engine"
    ]
