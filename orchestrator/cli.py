"""The pdrun command. Imports wait until a command needs them, so that --help and a dry run stay quick."""

import gc
import os
import pkgutil
import sys

from orchestrator.exit_status import BAD_INPUT, DONE, FAILED
from orchestrator.interrupts import Interrupts

COMMANDS = {
    "serve": "orchestrator.commands.run:serve",
    "report": "orchestrator.commands.report:report",
    "resume": "orchestrator.commands.resume:resume",
    "status": "orchestrator.commands.status:status",
    "logs": "orchestrator.commands.status:logs",
    "stop": "orchestrator.commands.status:stop",
    "doctor": "orchestrator.commands.doctor.command:doctor",
    "predict": "orchestrator.commands.predict:predict",
    "plan": "orchestrator.commands.plan:plan",
    "import": "orchestrator.commands.import_recipes:import_recipes",
    "calibrate": "orchestrator.commands.calibrate:calibrate",
}
"""Each takes its arguments and the Interrupts, and returns the exit status."""


def main() -> None:
    interrupts = Interrupts()
    gc.set_threshold(100_000)  # imports and drawing make many objects and little garbage
    try:
        status = _dispatch(sys.argv[1:], interrupts)
    except BaseException:
        if not interrupts.received:  # an import can turn KeyboardInterrupt into another error
            raise
        print("Interrupted.", file=sys.stderr, flush=True)
        os._exit(128 + interrupts.received)  # without waiting for a download's threads
    interrupts.ignore()
    gc.freeze()  # or the interpreter searches them all again as it exits
    sys.exit(128 + interrupts.received if interrupts.received else status)


def _dispatch(argv: list[str], interrupts: Interrupts) -> int:
    from engines.problems import BadInput

    try:
        return _command(argv, interrupts)
    except BadInput as error:
        count = len(error.problems)
        print(f"Error: {error}" if count == 1 else f"{count} problems; nothing was started.\n{error}", file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:  # as in `pdrun --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return FAILED


def _command(argv: list[str], interrupts: Interrupts) -> int:
    if argv == ["--version"]:
        from importlib.metadata import version

        print(f"pdrun {version('pdrun')}")
        return DONE
    name = argv[0] if argv and argv[0] in COMMANDS else None
    if argv and not name and not argv[0].startswith(("-", "~")) and "=" not in argv[0]:
        from engines.problems import BadInput, Problem, suggest

        fix = f"write key=value. For a command, {suggest(argv[0], COMMANDS)}"
        raise BadInput(Problem(argv[0], "this is neither a command nor an override.", fix))
    command = pkgutil.resolve_name(COMMANDS[name] if name else "orchestrator.commands.run:run")
    return int(command(argv[1:] if name else argv, interrupts))
