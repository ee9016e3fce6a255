"""The flags of engines that no registry has, recorded from their own parsers, and a parser rebuilt from the record.

To record them again, with the interpreter of an install (for LightLLM, any, with a checkout in PYTHONPATH):

    python -m tests.rigs.engines.recorded_parser lightllm|fastdeploy PYTHON VERSION
"""

import argparse
import importlib
import json
import subprocess
import sys
from pathlib import Path

RECORDS = Path(__file__).parents[2] / "data/flags"
TYPES = {"int": int, "float": float, "loads": json.loads}
_LIST_FLAGS = """
import json
def facts(action):
    choices = action.choices and [choice for choice in action.choices if choice is not None]
    return {"nargs": action.nargs, "type": getattr(action.type, "__name__", None), "choices": choices}
print(json.dumps({
    role: {flag: facts(action) for action in parser_for(role)._actions for flag in action.option_strings}
    for role in ("worker", "router")
}))
"""


def record(engine, python, version):
    program = importlib.import_module(f"engines.{engine}.adapter").PARSER + _LIST_FLAGS
    output = subprocess.run([python, "-c", program], capture_output=True, text=True, check=True).stdout
    parsers = json.loads(next(line for line in output.splitlines() if line.startswith('{"worker"')))
    if parsers["router"] == parsers["worker"]:
        del parsers["router"]
    rows = (
        {"parser": role, "flag": flag, **{name: fact for name, fact in facts.items() if fact not in (None, "str")}}
        for role, flags in parsers.items()
        for flag, facts in flags.items()
    )
    path = RECORDS / f"{engine}-{version}.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


class RecordedParser:
    def __init__(self, name):
        self.parsers = {}
        self.flags = set()
        for row in map(json.loads, (RECORDS / f"{name}.jsonl").read_text().splitlines()):
            parser = self.parsers.setdefault(row["parser"], argparse.ArgumentParser(add_help=False, allow_abbrev=False))
            self.flags.add(row["flag"].lstrip("-"))
            if row.get("nargs") == 0:
                parser.add_argument(row["flag"], action="store_true")
            else:
                kind = TYPES.get(row.get("type"), str)
                parser.add_argument(row["flag"], nargs=row.get("nargs"), type=kind, choices=row.get("choices"))

    def parse(self, process):
        return self.parsers.get(process.role, self.parsers["worker"]).parse_args(process.argv[3:])


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(record(*sys.argv[1:]))
