"""Times prefill and decode steps of Llama layers with random weights. step_times.py runs it in torch's environment.

It reads a JSON request on stdin, and prints the device's name and each step's seconds as JSON.
"""

import json
import statistics
import sys
import time

import torch
from torch.nn import functional

ROUNDS = 9


class Layer:
    def __init__(self, shape, random):
        hidden, self.head_dim, width = shape["hidden"], shape["head_dim"], shape["intermediate"]
        self.widths = [shape[heads] * self.head_dim for heads in ("heads", "kv_heads", "kv_heads")]
        self.norm = random(hidden)
        self.qkv, self.out = random(sum(self.widths), hidden), random(hidden, self.widths[0])
        self.up, self.down = random(2 * width, hidden), random(hidden, width)

    def __call__(self, states, keys, values):
        """The new tokens' KV goes at the end of keys and values."""
        batch, new, hidden = states.shape
        parts = functional.linear(functional.rms_norm(states, (hidden,), self.norm), self.qkv).split(self.widths, -1)
        query, key, value = (part.view(batch, new, -1, self.head_dim).transpose(1, 2) for part in parts)
        keys[:, :, -new:], values[:, :, -new:] = key, value
        if new == 1:  # the heads that share a KV head read it together, as in a serving engine's kernel
            grouped = query.reshape(batch, keys.shape[1], -1, self.head_dim)
            attended = functional.scaled_dot_product_attention(grouped, keys, values)
        else:
            attended = functional.scaled_dot_product_attention(query, keys, values, is_causal=True, enable_gqa=True)
            attended = attended.transpose(1, 2)
        states = states + functional.linear(attended.reshape(batch, new, -1), self.out)
        gate, up = functional.linear(functional.rms_norm(states, (hidden,), self.norm), self.up).chunk(2, -1)
        return states + functional.linear(functional.silu(gate) * up, self.down)


def median_s(step, on_gpu):
    step()
    if on_gpu:  # under a CUDA graph, as an engine's decode steps are
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        step = graph.replay
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@torch.inference_mode()
def main():
    request = json.load(sys.stdin)
    shape, on_gpu = request["shape"], request["on_gpu"]
    if on_gpu and not torch.cuda.is_available():
        sys.exit("This torch finds no GPU; add hardware=cpu and a small model to time the CPU.")

    def random(*size):
        device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
        return torch.randn(size, device=device, dtype=dtype) / size[-1] ** 0.5

    layers, head = [Layer(shape, random) for _ in range(shape["layers"])], random(shape["vocab"], shape["hidden"])

    def time_step(batch, cached, new):
        size = (batch, shape["kv_heads"], cached + new, shape["head_dim"])
        caches, first = [(random(*size), random(*size)) for _ in layers], random(batch, new, shape["hidden"])

        def step():
            states = first
            for layer, cache in zip(layers, caches, strict=True):
                states = layer(states, *cache)
            return functional.linear(states[:, -1], head).argmax(-1)

        return median_s(step, on_gpu)

    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(json.dumps({"device": device, "seconds": [time_step(*step) for step in request["steps"]]}))


if __name__ == "__main__":
    main()
