import pytest
from data import read_json


def test_standard_input_is_taken_byte_for_byte(gloam):
    for case in read_json("goldens/tokenizer.json")["cases"]:
        assert gloam.json("tokenize", "demo", stdin=case["text"].encode()) == case["ids"]


def test_a_file_loses_its_byte_order_mark_and_carriage_returns(gloam, tmp_path):
    path = tmp_path / "a b.txt"
    path.write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    expected = gloam.json("tokenize", "demo", "-p", "a\nb\n")
    assert gloam.json("tokenize", "demo", "-f", path) == expected


@pytest.mark.parametrize("command", ["tokenize", "perplexity", "run"])
def test_a_file_in_another_encoding_is_refused_with_its_line(gloam, tmp_path, command):
    path = tmp_path / "saved.txt"
    path.write_bytes("tea\r\ncafé au lait\r\n".encode("cp1252"))
    assert f"line 2 of {path} is not UTF-8" in gloam.complaint(command, "demo", "-f", path)


def test_tokens_are_listed_with_their_bytes(gloam):
    lines = gloam("tokenize", "demo", stdin=b'<|user|>\n\xff"').stdout.splitlines()
    expected = [["2011", '"<|user|>"'], ["198", r'"\n"'], ["187", r'"\xff"'], ["1", r'"\""']]
    assert [line.split() for line in lines] == expected
