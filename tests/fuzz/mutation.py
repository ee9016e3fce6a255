"""Seeded damage to bytes and to JSON, and the command line that the fuzzers share."""

import argparse
import itertools
import time

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 1.5, 1e308, 2**31, 2**63, 10**30, "", "a", "7", "\u2028", "error"),
    *([], [[]], [None], [1, "a"], ["a", "b"], [[1], [2]], [{}], {}, {"n": 2}, {"type": None}),
]


def damage_json(random, value):
    """One part of it replaced, dropped or nested deeply."""
    if isinstance(value, dict | list) and value and random.random() < 0.85:
        copy = value.copy()
        key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        if random.random() < 0.15:
            del copy[key]
        else:
            copy[key] = damage_json(random, copy[key])
        return copy
    if random.random() < 0.03:
        for _ in range(300):
            value = [value]
        return value
    return random.choice(ODD_VALUES)


def damage_bytes(random, data, words):
    for _ in range(random.choice((1, 1, 2, 5))):
        start = random.randrange(len(data) + 1)
        end = min(len(data), start + random.choice((0, 1, 1, 4, 40)))
        new = random.choice((b"", random.randbytes(1), random.choice(words), data[start:end] * random.choice((2, 900))))
        data = data[:start] + new + data[end:]
    return data[: random.randrange(len(data) + 1)] if random.random() < 0.1 else data


def cut(random, data):
    places = sorted(random.randrange(len(data) + 1) for _ in range(random.choice((0, 1, 3, 12))))
    return [data[start:end] for start, end in itertools.pairwise([0, *places, len(data)]) if end > start]


def main(fuzz, cases_per_batch):
    """fuzz(seeds) raises, naming the seed, if a case goes wrong."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpu-seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    seed = args.seed
    while time.process_time() < args.cpu_seconds:
        fuzz(range(seed, seed := seed + cases_per_batch))
    print(f"{seed - args.seed:,} cases passed in {time.process_time():.0f} s of CPU.")
