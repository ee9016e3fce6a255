"""Times one device with torch, and prints what it found as a line of JSON.

Its text is run by whichever interpreter has torch, so it imports nothing of pdrun's. It is the only code of pdrun's
that opens CUDA. Its argument is cpu or cuda; CUDA_VISIBLE_DEVICES lists the GPU to time, and then perhaps a peer.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

ROUNDS = 5
ROUND_S = {"cpu": 0.05, "cuda": 0.2}  # long enough for a GPU's clock to settle under its power limit
MATRIX = {"cpu": 1024, "cuda": 8192}
BUFFER_BYTES = {"cpu": 2**28, "cuda": 2**30}  # far beyond any cache
HOST_BUFFER_BYTES = 2**28


class Bench:
    def __init__(self, torch: Any, kind: str) -> None:
        self.torch, self.kind = torch, kind
        self.devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if kind == "cuda" else ["cpu"]

    def per_second(self, work: Callable[[], Any]) -> float:
        """The median of some rounds, after one call that loads the kernel and one that sizes a round."""
        self._time(work, 1)
        calls = max(1, round(ROUND_S[self.kind] / self._time(work, 1)))
        return calls / statistics.median(self._time(work, calls) for _ in range(ROUNDS))

    def _time(self, work: Callable[[], Any], calls: int) -> float:
        self._wait()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        self._wait()
        return time.perf_counter() - began

    def _wait(self) -> None:
        if self.kind == "cuda":
            for device in self.devices:
                self.torch.cuda.synchronize(device)

    def _matrices(self, dtype: Any) -> tuple[Any, Any]:
        """Random, since zeros draw less power and run faster. The second is column-major, as a layer's weights are."""
        size = MATRIX[self.kind]
        left, right = (self.torch.randn(size, size, device=self.devices[0]).to(dtype) for _ in range(2))
        return left, right.t()

    def matmul_tflops(self, dtype: Any) -> float:
        left, right = self._matrices(dtype)
        return 2 * MATRIX[self.kind] ** 3 * self.per_second(lambda: self.torch.mm(left, right)) / 1e12

    def fp8_tflops(self) -> float:
        torch = self.torch
        left, right = self._matrices(torch.float8_e4m3fn)
        one = torch.ones((), dtype=torch.float32, device=self.devices[0])
        rate = self.per_second(
            lambda: torch._scaled_mm(left, right, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        )
        return 2 * MATRIX[self.kind] ** 3 * rate / 1e12

    def _buffer(self, size: int, device: str) -> Any:
        return self.torch.ones(size // 4, dtype=self.torch.float32, device=device)

    def read_gb_s(self) -> float:
        size = BUFFER_BYTES[self.kind]
        return size * self.per_second(self._buffer(size, self.devices[0]).sum) / 1e9

    def copy_gb_s(self, destination: str) -> float:
        size = BUFFER_BYTES[self.kind]
        source, copy = self._buffer(size, self.devices[0]), self._buffer(size, destination)
        return size * self.per_second(lambda: copy.copy_(source)) / 1e9

    def host_copy_gb_s(self) -> float:
        """The slower of the two directions."""
        host = self._buffer(HOST_BUFFER_BYTES, "cpu").pin_memory()
        gpu = self._buffer(HOST_BUFFER_BYTES, self.devices[0])
        up = self.per_second(lambda: gpu.copy_(host, non_blocking=True))
        down = self.per_second(lambda: host.copy_(gpu, non_blocking=True))
        return HOST_BUFFER_BYTES * min(up, down) / 1e9


def measure(torch: Any, kind: str) -> dict[str, Any]:
    found: dict[str, Any] = {"torch": str(torch.__version__), "rates": {}, "skipped": {}}
    if kind == "cuda" and not torch.version.cuda:
        return {"unable": f"torch {torch.__version__} is not a CUDA build"}
    if kind == "cuda":
        torch.cuda.init()  # raises with the reason, where is_available() would only say no
        gpu = torch.cuda.get_device_properties(0)
        capability = (gpu.major, gpu.minor)
        dtype = "bfloat16" if capability >= (8, 0) else "float16"
        found |= {"name": gpu.name, "uuid": str(getattr(gpu, "uuid", "")), "memory_gib": gpu.total_memory / 2**30}
    else:
        torch.set_num_threads(1)  # as pdrun runs each worker on a CPU
        capability, dtype = (0, 0), "float32"

    bench = Bench(torch, kind)
    found["dtype"], rates = dtype, found["rates"]
    rates["matmul_tflops"] = bench.matmul_tflops(getattr(torch, dtype))
    rates["copy_gb_s"] = bench.copy_gb_s(bench.devices[0])
    rates["memory_gb_s"] = max(bench.read_gb_s(), 2 * rates["copy_gb_s"])  # a copy reads and writes
    optional: dict[str, Callable[[], float]] = {}
    if kind == "cuda":
        optional["host_copy_gb_s"] = bench.host_copy_gb_s
    if len(bench.devices) > 1:
        optional["peer_copy_gb_s"] = lambda: bench.copy_gb_s(bench.devices[1])
        found["peer_access"] = bool(torch.cuda.can_device_access_peer(0, 1))
    if capability >= (8, 9):
        optional["fp8_tflops"] = bench.fp8_tflops  # last: its call is private to torch, and the likeliest to fail
    for name, rate in optional.items():
        try:
            rates[name] = rate()
        except Exception as error:
            found["skipped"][name] = _first_line(error)
    return found


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def main() -> None:
    try:
        import torch  # type: ignore[import-not-found, unused-ignore]

        found = measure(torch, sys.argv[1])
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        found = {"unable": "torch is not installed"} if absent else {"error": _first_line(error)}
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
