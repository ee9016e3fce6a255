import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.problems import BadInput
from sweeps.store.run_folder import RunFolder


def test_runs_that_start_in_the_same_second_get_their_own_folders(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda form: "frozen")
    with ThreadPoolExecutor(8) as threads:
        folders = list(threads.map(lambda _: RunFolder.create(None, "1p1d", {}).path, range(8)))
    assert len(set(folders)) == 8
    with pytest.raises(BadInput):
        RunFolder.create(folders[0], "1p1d", {})
