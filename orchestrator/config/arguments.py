"""The flags of the commands that take a config: Hydra's, and two of our own."""

import argparse
from pathlib import Path
from typing import NoReturn

from engines.problems import BadInput, Problem, closest
from orchestrator.config.explain import KEYS, unknown_key

HELP = Path(__file__).with_name("help.txt")


class Parser(argparse.ArgumentParser):
    """Hydra's own cannot be built on Python 3.14."""

    def __init__(self) -> None:
        super().__init__("pdrun", add_help=False)
        add = self.add_argument
        add("overrides", nargs="*", help="key=value")
        add("--help", "-h", action="store_true", help="pdrun's help")
        add("--hydra-help", action="store_true", help="this help")
        add("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and run nothing")
        add("--resolve", action="store_true", help="with --cfg: resolve each ${...}")
        add("--package", "-p", help="with --cfg: only this part")
        add("--run", "-r", action="store_true", help="one run, which is the default")
        add("--multirun", "-m", action="store_true", help="a run for each combination of values")
        add("--shell-completion", "-sc", action="store_true", help='tab completion: eval "$(pdrun -sc install=bash)"')
        add("--config-dir", "-cd", help="a folder with your own topology/, model/ and so on")
        add("--config-path", "-cp", help="the same")
        add("--config-name", "-cn", help="your own file in place of pdrun.yaml")
        topics = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
        add("--info", "-i", nargs="?", const="all", choices=topics, help="how Hydra composes the config")
        add("--from", dest="origin", metavar="DIR", help="start from that run's saved config")
        add("--trust", action="store_true", help="with --from: although the folder is another user's")

    def read(self, argv: list[str]) -> argparse.Namespace:
        args, unknown = self.parse_known_intermixed_args(argv)
        if flag := next((word for word in unknown if word.startswith("-")), None):
            raise BadInput(
                Problem(flag, "pdrun has no such flag; its settings are written key=value.", _as_override(flag, argv))
            )
        args.overrides += unknown
        return args

    def error(self, message: str) -> NoReturn:
        raise BadInput(Problem("pdrun", f"{message}.", "`pdrun --hydra-help` lists the flags."))


def _as_override(flag: str, argv: list[str]) -> str:
    name, equals, value = flag.lstrip("-").partition("=")
    name, following = name.replace("-", "_"), argv[argv.index(flag) + 1 :][:1] if flag in argv else []
    value = (
        value if equals else next((word for word in following if not word.startswith("-") and "=" not in word), "true")
    )
    namesakes = [key for key in KEYS if key == name] or [
        key for key in KEYS if key.endswith(f".{name}") and ".calibration." not in key
    ]
    if keys := namesakes or [key for key in [closest(name, KEYS)] if key]:
        return f"write {' or '.join(f'{key}={value}' for key in keys)}"
    return (
        f"for an engine's own flag, write topology.decode.args.{flag.lstrip('-').partition('=')[0]}={value}. "
        f"Otherwise, {unknown_key(name).fix}"
    )
