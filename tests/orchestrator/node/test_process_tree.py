import os
import sys

import psutil
import pytest

from orchestrator.node import process_tree


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a start time follow the clock")
def test_a_process_is_still_known_after_the_clock_is_set(monkeypatch):
    pid, began = process_tree.identity(os.getpid())
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: 1e9)
    assert process_tree.living(pid, began)
    assert not process_tree.living(pid, began + 1)
