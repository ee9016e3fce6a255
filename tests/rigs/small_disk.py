"""File systems small enough to fill. They must be mounted before a cluster starts, or its hosts will not see them."""

import contextlib
import queue
import shutil
import subprocess
import tempfile
from pathlib import Path


class SmallDisks:
    def __init__(self, folders):
        self._free = queue.SimpleQueue()
        for folder in folders:
            self._free.put(folder)

    @contextlib.contextmanager
    def borrow(self):
        disk = self._free.get()
        try:
            yield Path(tempfile.mkdtemp(dir=disk))
        finally:
            for path in disk.iterdir():
                shutil.rmtree(path)
            self._free.put(disk)


@contextlib.contextmanager
def small_disks(count=2):
    with contextlib.ExitStack() as mounted:
        folders = [Path(mounted.enter_context(tempfile.TemporaryDirectory(prefix="disk-"))) for _ in range(count)]
        for folder in folders:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], check=True)
            mounted.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        yield SmallDisks(folders)


def fill(folder):
    with (folder / "filler").open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(4096)):
            pass
