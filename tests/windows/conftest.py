import signal
import subprocess

import pytest


@pytest.fixture(scope="module", autouse=True)
def servers_stop_at_ctrl_c():
    """Wine makes SIGINT into Ctrl-C, and dies of SIGTERM."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "terminate", lambda self: self.send_signal(signal.SIGINT))
        yield
