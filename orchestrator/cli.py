"""The pdrun command. Imports wait until a command needs them, so that --help and a dry run stay quick."""

import errno
import gc
import os
import pkgutil
import sys

from orchestrator.commands.usage import COMMAND_HELP, SHARED_HELP
from orchestrator.exit_status import BAD_INPUT, DONE, FAILED
from orchestrator.interrupts import Interrupts

COMMANDS = {
    "serve": "orchestrator.commands.run:serve",
    "report": "orchestrator.commands.report:report",
    "resume": "orchestrator.commands.resume:resume",
    "status": "orchestrator.commands.status:status",
    "logs": "orchestrator.commands.status:logs",
    "stop": "orchestrator.commands.status:stop",
    "list": "orchestrator.commands.history:list_runs",
    "rerun": "orchestrator.commands.history:rerun",
    "doctor": "orchestrator.commands.doctor.command:doctor",
    "predict": "orchestrator.commands.predict:predict",
    "plan": "orchestrator.commands.plan:plan",
    "import": "orchestrator.commands.import_recipes:import_recipes",
    "export": "orchestrator.commands.export:export",
    "calibrate": "orchestrator.commands.calibrate:calibrate",
}
"""Each takes its arguments and the Interrupts, and returns the exit status."""
_FIXES: dict[int | None, str] = {
    **dict.fromkeys((errno.EACCES, errno.EROFS), "copy the folder to a place where you may write, or set out= to one."),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "free some space there, or set out= to another disk."),
}


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # a path's other letters would be no text to pyarrow or YAML
        os.execve(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    interrupts = Interrupts()
    _steady_streams()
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


def _steady_streams() -> None:
    """One that the shell closed, or whose encoding lacks a letter, must not end a run."""
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115  (it takes the closed descriptor)
            os.set_inheritable(getattr(sys, name).fileno(), True)
        elif stream.errors == "strict" or stream.encoding == "ascii":
            stream.reconfigure(errors="replace")


def _dispatch(argv: list[str], interrupts: Interrupts) -> int:
    from engines.problems import BadInput

    try:
        return _command(argv, interrupts)
    except BadInput as error:
        count = len(error.problems)
        _complain(f"Error: {error}" if count == 1 else f"{count} problems; nothing was started.\n{error}")
        return BAD_INPUT
    except BrokenPipeError:  # as in `pdrun --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename and error.strerror else str(error)
        _complain(f"Error: {cause}" + (f"\n  Fix: {_FIXES[error.errno]}" if error.errno in _FIXES else ""))
        return FAILED
    except MemoryError:
        _complain("Error: pdrun ran out of memory.\n  Fix: use fewer requests a point, or workload.trace_limit.")
        return FAILED


def _complain(text: str) -> None:
    from orchestrator.masking import masked

    print(masked(text), file=sys.stderr)


def _command(argv: list[str], interrupts: Interrupts) -> int:
    if "--version" in argv:
        from importlib.metadata import version

        print(f"pdrun {version('pdrun')}")
        return DONE
    name = argv[0] if argv and argv[0] in COMMANDS else None
    if argv and not name and not argv[0].startswith(("-", "~")) and "=" not in argv[0]:
        from engines.problems import BadInput, Problem, suggest

        fix = f"write key=value. For a command, {suggest(argv[0], COMMANDS)}"
        raise BadInput(Problem(argv[0], "this is neither a command nor an override.", fix))
    if name in COMMAND_HELP and {"-h", "--help"} & set(argv):
        print(COMMAND_HELP[name], SHARED_HELP, sep="\n\n")
        return DONE
    from orchestrator.terminal import step

    with step("Starting", in_pipes=False):
        command = pkgutil.resolve_name(COMMANDS[name] if name else "orchestrator.commands.run:run")
    return int(command(argv[1:] if name else argv, interrupts))
