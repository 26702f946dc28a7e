"""`gloam run` as a person at a terminal sees it."""

import json
import os
import pty
import select
import signal
import subprocess
import termios
import time

import pytest
from data import GREETING

DIM = "\x1b[2m"
PATIENCE = 60  # seconds


class Terminal:
    def __init__(self, command, environment):
        self.keyboard, screen = pty.openpty()
        streams = {"stdin": screen, "stdout": screen, "stderr": screen}
        # libedit passes a signal on to its whole process group.
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        os.close(screen)
        self.unread = b""

    def type(self, keys):
        """libedit shows its prompt before it takes over the terminal, which garbles early keys."""
        deadline = time.monotonic() + PATIENCE
        while termios.tcgetattr(self.keyboard)[3] & termios.ICANON:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        os.write(self.keyboard, keys.encode())

    def until(self, text):
        """What is shown up to `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.keyboard], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.keyboard, 4096)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode()

    def ask(self, keys):
        self.until("> ")
        self.type(keys + "\n")


@pytest.fixture
def chat(gloam):
    opened = []

    def start(*flags, no_color=""):
        environment = {**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": no_color}
        opened.append(Terminal(gloam.command("run", "demo", "--temp", 0, *flags), environment))
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.keyboard)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_lines_are_edited_and_only_reasoning_is_dimmed(chat, no_color):
    terminal = chat(no_color=no_color)
    terminal.ask("ello王\x7f!\x01H")
    shown = terminal.until(GREETING)
    assert (DIM in shown) == (not no_color)
    assert "The user greets me." in shown.replace(DIM, "").replace("\x1b[0m", "")
    assert "[prompt 9 tokens" in terminal.until("/s")
    terminal.ask("/exit")
    assert terminal.process.wait(PATIENCE) == 0


def test_ctrl_c_stops_only_the_answer(chat):
    terminal = chat("--ignore-eos", "--backend", "ref", "-c", 100_000)
    terminal.ask("Hello!")
    terminal.until("Hello! I")
    terminal.process.send_signal(signal.SIGINT)
    assert "stopped]" in terminal.until("\n> ")
    terminal.type("/exit\n")
    assert terminal.process.wait(PATIENCE) == 0


def test_a_message_that_does_not_fit_is_dropped(chat):
    terminal = chat("-c", 64)
    terminal.ask("word " * 100)
    terminal.until("/clear starts again")
    terminal.ask("Hello!")
    terminal.until(GREETING)
    terminal.until("> ")
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE) == 0


def test_a_paste_is_one_message_and_commands_are_none(chat, tmp_path):
    terminal = chat("-n", 1, "-t", 1, "--backend", "cpu")
    block = "/clear\n\tone \\\n\n王 " + "two " * 20
    terminal.until("\x1b[?2004h")
    terminal.ask("\x1b[200~" + block.replace("\n", "\r\n") + "\x1b[201~!")
    terminal.until("answer 1 tokens")
    terminal.ask("no marks\n\taround\nthese")
    terminal.until("answer 1 tokens")
    (tmp_path / "mine").write_text("mine")
    for command, shown in [
        ("/claer", "did you mean '/clear'?"),
        ("/help", "/system [TEXT]"),
        (f"/save {tmp_path}/mine", "exists already"),
        (f"/save {tmp_path}/no/folder", "No such file"),
        (f"/save {tmp_path}/a chat", "Saved"),
    ]:
        terminal.ask(command)
        terminal.until(shown)
    said = json.loads((tmp_path / "a chat").read_text())["messages"]
    assert [m["content"] for m in said[::2]] == [block + "!", "no marks\n\taround\nthese"]
    assert len(said) == 4 and (tmp_path / "mine").read_text() == "mine"

    terminal.until("> ")
    terminal.type("")
    terminal.process.terminate()
    terminal.until("\x1b[?2004l")
    assert terminal.process.wait(PATIENCE) == -signal.SIGTERM
