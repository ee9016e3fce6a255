"""A machine that seems to have GPUs, and an environment that seems to hold vLLM. For the launcher's tests only."""

import os
import sys

UUIDS = [f"GPU-{index:08x}-1111-2222-3333-444444444444" for index in range(16)]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class FakeMachine:
    def __init__(self, folder, patch):
        self._folder = folder
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

    def set_gpus(self, count, name="NVIDIA H100 80GB HBM3", mib=81559, busy=()):
        rows = (f"{i}, {UUIDS[i]}, {name}, {mib}, {1000 if i in busy else mib - 500}" for i in range(count))
        script(self._folder / "bin/nvidia-smi", "#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))

    def engine(self, code="", **versions):
        """Returns the override that selects an environment with these packages, whose `vllm` runs this code."""
        home = self._folder / "engine"
        for package, version in versions.items():
            script(home / "site" / package / "__init__.py", "")
            script(home / "site" / f"{package}-{version}.dist-info/METADATA", f"Name: {package}\nVersion: {version}\n")
        script(home / "bin/vllm", f"#!{sys.executable}\n{code}")
        python = script(home / "bin/python", f'#!/bin/sh\nPYTHONPATH="{home}/site" exec "{sys.executable}" -S "$@"\n')
        return f"engine.python={python}"
