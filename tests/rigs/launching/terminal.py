"""Runs pdrun in a real pseudo-terminal, and keeps what a person would see on its screen."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.rigs.command import PDRUN

COLUMNS, ROWS = 120, 24


class Terminal(contextlib.AbstractContextManager):
    def __init__(self, *words):
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen([PDRUN, *words], env=env | {"TERM": "xterm"}, start_new_session=True, **streams)
        os.close(theirs)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display)

    def wait_for(self, pattern, timeout_s=90):
        deadline = time.monotonic() + timeout_s
        while not (match := re.search(pattern, self.text, re.M)):
            assert time.monotonic() < deadline, self.text
            assert self._read(0.1) or self.process.poll() is None, self.text
        return match

    def final_text(self):
        while self._read(0.1) or self.process.poll() is None:
            pass
        return self.text

    def _read(self, timeout_s):
        with contextlib.suppress(OSError):  # once the last writer has gone
            if select.select([self._ours], [], [], timeout_s)[0]:
                self._stream.feed(data := os.read(self._ours, 65536))
                return data
        return b""

    def __exit__(self, *error):
        self.process.terminate()
        self.final_text()
        os.close(self._ours)
