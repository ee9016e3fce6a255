"""A machine that seems to have GPUs, and an environment that seems to hold vLLM. For the launcher's tests only."""

import ctypes
import os
import sys

# A run locks its GPUs by UUID across the machine, so each test process has its own.
UUIDS = [f"GPU-{index:08x}-1111-2222-3333-{os.getpid():012x}" for index in range(16)]
SLICES = [uuid.replace("GPU", "MIG") for uuid in UUIDS[:7]]
SUCCESS, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 0, 2, 3, 7  # nvmlReturn_t


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class FakeMachine:
    def __init__(self, folder, patch):
        self._folder, self._patch, self._count = folder, patch, 0
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

    def set_gpus(self, count, name="NVIDIA H100 80GB HBM3", mib=81559, busy=()):
        self._count = count
        free = mib if mib == "[N/A]" else mib - 500
        rows = (f"{i}, {UUIDS[i]}, {name}, {mib}, {1000 if i in busy else free}" for i in range(count))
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

    def set_activity(self, utilisation=0, watts=70.0, holders=(), slices=0):
        """What NVML says of set_gpus's GPUs, in this process. holders are (GPU, pid, MiB); MIG divides the first."""
        import pynvml

        from orchestrator.facts import nvml

        self._patch.setattr(pynvml, "nvmlLib", _Driver(self._count, utilisation, watts, holders, slices))
        self._patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        self._patch.setattr(nvml, "_start", pynvml.nvmlInit)


class _Driver:
    """Stands where libnvidia-ml would, under NVIDIA's real bindings. A handle is the address of a GPU's index."""

    def __init__(self, count, utilisation, watts, holders, slices):
        self._slices = [ctypes.c_int(-1 - index) for index in range(slices)]
        self._utilisation, self._watts, self._holders = utilisation, watts, holders
        self._indices = [ctypes.c_int(index) for index in range(count)]

    def nvmlInitWithFlags(self, flags):
        return SUCCESS

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = b"580.65.06"
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self._indices)
        return SUCCESS

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if index.value >= len(self._indices):
            return INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(handle._obj).value = ctypes.addressof(self._indices[index.value])
        return SUCCESS

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        known = uuid.value.decode() in UUIDS
        index = ctypes.c_uint(UUIDS.index(uuid.value.decode()) if known else len(UUIDS))
        return self.nvmlDeviceGetHandleByIndex_v2(index, handle)

    def _index(self, handle):
        return ctypes.cast(handle, ctypes.POINTER(ctypes.c_int))[0]

    def _held(self, handle):
        return [(pid, mib * 2**20) for gpu, pid, mib in self._holders if gpu == self._index(handle)]

    def nvmlDeviceGetMigMode(self, handle, current, pending):
        current._obj.value = bool(self._slices) and self._index(handle) == 0
        return SUCCESS

    def nvmlDeviceGetMaxMigDeviceCount(self, handle, count):
        count._obj.value = 7
        return SUCCESS

    def nvmlDeviceGetMigDeviceHandleByIndex(self, parent, index, handle):
        if index.value >= len(self._slices):
            return INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(handle._obj).value = ctypes.addressof(self._slices[index.value])
        return SUCCESS

    def nvmlDeviceGetUUID(self, handle, text, size):
        text.value = SLICES[-1 - self._index(handle)].encode()
        return SUCCESS

    def nvmlDeviceGetName(self, handle, text, size):
        text.value = b"NVIDIA H100 80GB HBM3 MIG 3g.40gb"
        return SUCCESS

    def nvmlDeviceGetUtilizationRates(self, handle, rates):
        rates._obj.gpu = self._utilisation if self._held(handle) else 0
        return SUCCESS

    def nvmlDeviceGetPowerUsage(self, handle, milliwatts):
        milliwatts._obj.value = round(1000 * (self._watts or 0))
        return SUCCESS if self._watts else NOT_SUPPORTED

    def nvmlDeviceGetMemoryInfo(self, handle, memory):
        memory._obj.total = memory._obj.free = 40192 * 2**20
        memory._obj.used = sum(size for _, size in self._held(handle))
        return SUCCESS

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, processes):
        held = self._held(handle)
        count._obj.value = len(held)
        if held and processes is None:
            return INSUFFICIENT_SIZE
        for index, (pid, size) in enumerate(held):
            processes[index].pid, processes[index].usedGpuMemory = pid, size
        return SUCCESS
