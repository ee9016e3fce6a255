"""Odd values for every config key, and damage to every file of a run folder. Each command runs in a capped fork.

python -m tests.fuzz.commands keys --seed 1
"""

import argparse
import importlib
import itertools
import os
import random
import resource
import shutil
import sys
import tempfile
import traceback
from dataclasses import is_dataclass
from pathlib import Path

from orchestrator import cli
from orchestrator.config.explain import KEYS
from tests.fuzz.folder_damage import damage
from tests.release.released import RELEASE

MEMORY_BYTES, CPU_S = 4 << 30, 20
WHOLE = ["0", "1", "2", "3", "-1", "1000000000", "9" * 30]
FRACTIONS = [*WHOLE, "0.5", "1e-300", "1e308", "nan", "inf"]
TEXTS = ["", "x", "é ü", "a,b", "<b>$(x)", "${x}", "%s{0}", "x" * 5000]
ANY = [*FRACTIONS, *TEXTS, "null", "true", "[]", "[0]", "[a]", "[[1]]", "{}", "{a:1}", "{a:{b:[]}}", "???"]
SMALL = ["workload.isl=64", "workload.osl=4", "load.concurrency=[2]", "load.min_requests=4"]
GPUS = ["hardware=h100", "engine.python=/none"]
CONFIG_COMMANDS = [
    *([f"engine={name}", *GPUS] for name in ("vllm", "sglang", "dynamo", "trtllm", "lightllm", "fastdeploy")),
    ["launcher=slurm", "topology=2agg", *GPUS],
    ["load.rate=2", "workload=chat"],
    ["serve"],
    ["predict", *SMALL],
    ["predict", "topology=agg", "load.rate=2", "load.arrival=bursty", *SMALL[:2], SMALL[3]],
]
FOLDER_COMMANDS = [
    ["report"],
    ["status"],
    ["list"],
    ["logs"],
    ["stop"],
    ["resume"],
    ["calibrate"],
    ["rerun", "--trust", "dry_run=true"],
]


def value_for(draw, kind):
    """Mostly of the key's own type, since those get furthest."""
    name = str(kind)
    if draw.random() < 0.1:
        return draw.choice(ANY)
    numbers = FRACTIONS if "float" in name else WHOLE if "int" in name else None
    if "dict" in name:
        return f"{{a:{draw.choice(FRACTIONS)}}}"
    if "list" in name:
        return f"[{draw.choice(numbers or ['x', 'all'])}]"
    return draw.choice(numbers or (["true", "false"] if "bool" in name else TEXTS))


def key_cases(draw, at_once):
    """A value for each key."""
    keys = [key for key, kind in KEYS.items() if not is_dataclass(kind) and key != "dry_run"]
    draw.shuffle(keys)
    for start in range(0, len(keys), at_once):
        command = draw.choice(CONFIG_COMMANDS)
        overrides = [f"{key}={value_for(draw, KEYS[key])}" for key in keys[start : start + at_once]]
        yield [*command, *overrides, *([] if "predict" in command else ["dry_run=true"])], ""


def folder_cases(draw, scratch):
    """Damage to each file."""
    study = shutil.copytree(RELEASE, scratch / "study")
    assert not fault(["predict", "-m", "topology=agg,1p1d", *SMALL, "load.repeats=2", f"out={study}/today"])
    folders = [study / name for name in ("today", "killed", "plan", "comparison")]
    files = sorted(file for folder in folders for file in folder.rglob("*") if file.is_file())
    files = [file.relative_to(study) for file in files if file.parent.name != "figures"]
    for file in draw.sample(files, len(files)):
        shutil.copytree(study, ".", dirs_exist_ok=True)
        name, *options = draw.choice(FOLDER_COMMANDS)
        yield [name, file.parts[0], *options], f"{file}: {damage(draw, file)}"


def fault(argv):
    """What is wrong with how the command ended, if anything."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(errors.fileno(), 2)
            os._exit(capped(argv))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        said = errors.read()
    if status not in (0, 1, 2, 3) or "Traceback" in said or "Warning: " in said.replace("\nWarning: ", "")[1:]:
        return f"exit {status}\n{said[-1200:]}"
    return f"no fix is given\n{said[-600:]}" if status == 2 and "Fix:" not in said else None


def capped(argv):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    sys.argv = ["pdrun", *argv]
    try:
        cli.main()
    except SystemExit as ended:
        return ended.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
    return 70


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["keys", "folders"])
    parser.add_argument("--cases", type=int, help="stop after so many, and not after all keys or files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keys-at-once", type=int, default=1)
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    for module in ("run", "predict", "report", "resume", "status", "calibrate"):
        importlib.import_module(f"orchestrator.commands.{module}")  # once, and not in every fork
    draw, faults = random.Random(args.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        cases = key_cases(draw, args.keys_at_once) if args.what == "keys" else folder_cases(draw, Path(scratch))
        here = Path(scratch, "here")
        here.mkdir()
        os.chdir(here)
        for argv, note in itertools.islice(cases, args.cases):
            faults.append(found := fault(argv))
            if found:
                print(f"== pdrun {' '.join(word[:80] for word in argv)}  {note}\n{found}", flush=True)
            shutil.rmtree(here)
            here.mkdir()
            os.chdir(here)
    print(f"{sum(map(bool, faults))} faults in {len(faults)} cases")
    return any(faults)


if __name__ == "__main__":
    sys.exit(main())
