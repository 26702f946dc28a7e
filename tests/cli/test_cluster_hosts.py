"""gloam-mpi on two hosts, which are network namespaces, and what it does when one fails."""

import contextlib
import os
import shutil
import signal
import subprocess

import openai
import pytest
from data import DSA, GREETING
from ranks import Job, launcher
from serving import await_true, user

from hosts import DEVICE, two_hosts


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(two_hosts())
        except (FileNotFoundError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need iproute2 and root")
        made.connect()
        stack.enter_context(made.inside("alpha"))
        yield made


def is_gone(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/stat") as f:
        return f.read().rsplit(")")[-1].split()[0] == "Z"
    return True


@pytest.mark.parametrize("mishap", ["killed", "frozen", "cut off"])
def test_a_lost_rank_is_named_to_the_client_and_ends_the_job(gloam, hosts, tmp_path, mishap):
    ranks = launcher(gloam, 2, *hosts.mpirun_flags())
    with Job(ranks, tmp_path, DSA, "-c", 65536, "-np", 2, "--rank-timeout", 3) as job:
        client = job.sdk(openai)
        request = {"model": "any", "messages": [user("Hello!")]}
        assert client.chat.completions.create(**request).choices[0].message.content == GREETING

        stream = client.chat.completions.create(
            **request, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        if mishap == "cut off":
            hosts.ip("beta", f"link set {DEVICE} down")
        else:
            os.kill(job.ranks[1], signal.SIGKILL if mishap == "killed" else signal.SIGSTOP)
        with pytest.raises(openai.APIError, match="rank 1 on beta"):
            list(stream)
        assert job.process.wait(120) != 0
        assert "rank 1 on beta" in job.log(), job.log()
        await_true(lambda: is_gone(job.ranks[1]))


def test_a_different_model_file_is_refused(gloam, hosts, tmp_path):
    other = tmp_path / "model.gguf"
    shutil.copy(DSA, other)
    with other.open("r+b") as file:
        file.seek(DSA.stat().st_size // 2)
        file.write(b"\1\2\3\4")
    ranks = launcher(gloam, 2, *hosts.mpirun_flags(), last=lambda _: ("serve", other))
    complaint = ranks.complaint("serve", DSA, "--port", 0, "--cache-disk", 0)
    assert "rank 1 on beta has a different model file than rank 0" in complaint
