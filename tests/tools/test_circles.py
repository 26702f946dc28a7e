from circles import find_circles
from source_files import read_sources


def circles_in(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return list(find_circles(read_sources(folder)))


def test_a_source_file_and_its_header_are_one_module(tmp_path):
    files = {"a.h": "", "a.c": '#include "a.h"\n#include "b.h"\n', "b.h": '#include "c.h"\n'}
    assert circles_in(tmp_path, files | {"c.h": ""}) == []
    assert circles_in(tmp_path, {"c.c": '#include "a.h"\n'}) == [
        "a circle: a.c includes b.h; b.h includes c.h; c.c includes a.h"
    ]


def test_a_shared_header_hides_no_circle_of_calls(tmp_path):
    files = {
        "all.h": "int first(void);\nextern const int table[];\n",
        "a.c": '#include "all.h"\nint first(void) {\n    return table[0];\n}\n',
        "b.c": '#include "all.h"\nvoid *hook = first;\nconst int table[] = {0};\n',
    }
    assert circles_in(tmp_path, files) == ["a circle: a.c uses table; b.c uses first"]


def test_comments_strings_members_and_static_namesakes_are_no_uses(tmp_path):
    files = {
        "all.h": "void first(void);\nvoid second(void);\n",
        "a.c": '#include "all.h"\nvoid first(void) {\n    second();\n    helper();\n}\n'
        "static void helper(void) {\n}\n",
        "b.c": '#include "all.h"\nvoid second(void) {\n'
        '    helper("first()", p->first, s.first); /* first() */\n}\n',
    }
    assert circles_in(tmp_path, files) == []
