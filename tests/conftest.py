"""The program under test."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def pytest_addoption(parser):
    default = os.environ.get("GLOAM", ROOT / "build/gloam")
    parser.addoption("--gloam", default=default, help="the program to test")


class Gloam:
    def __init__(self, path):
        self.path = Path(path).resolve()

    def command(self, *arguments):
        return [self.path, *map(str, arguments)]

    def __call__(self, *arguments, stdin=b"", status=0, timeout=300):
        """Runs it, checks its exit status, and returns the process with its output as text."""
        done = subprocess.run(
            self.command(*arguments),
            input=stdin,
            capture_output=True,
            cwd=ROOT,
            timeout=timeout,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
        assert done.returncode == status, done.stderr
        assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, **settings):
        return json.loads(self(*arguments, "--json", **settings).stdout)

    def complaint(self, *arguments, status=1, **settings):
        """The message of a run that must fail and print no result."""
        done = self(*arguments, status=status, **settings)
        assert not done.stdout
        return done.stderr


@pytest.fixture(scope="session")
def gloam(request):
    return Gloam(request.config.getoption("--gloam"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of models, and none of the user's settings for the hub."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "the cache"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "the cache"
