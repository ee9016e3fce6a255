"""The first cases of each fuzzer."""

import subprocess
import sys

import pytest

from tests.fuzz import router, stream
from tests.rigs.command import ROOT


def test_the_router_survives_damaged_requests_and_replies_and_keeps_no_closed_connection():
    router.fuzz(range(300))


def test_a_stream_of_any_shape_gives_its_true_tpot_and_a_damaged_one_a_row_that_could_be_true():
    stream.fuzz(range(150))


@pytest.mark.parametrize(
    "arguments",
    [
        "keys --keys-at-once 16",
        "folders --cases 6",
        pytest.param("keys", marks=pytest.mark.slow),
        pytest.param("folders", marks=pytest.mark.slow),
    ],
)
def test_a_command_with_odd_values_or_a_damaged_folder_succeeds_or_gives_a_clear_error(arguments):
    command = [sys.executable, "-m", "tests.fuzz.commands", *arguments.split()]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
