import gzip
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from engines.problems import BadInput
from orchestrator.config.sources import UserFiles
from sweeps.datasets.yaml_text import load_values

ROLE = "prefill:\n  workers: 2\n  gpu_memory_utilization: 0.85\n  args: {Some-Flag: '0,5'}\n"
TYPES = {"isl": int, "timeout_s": float | None, "concurrency": list[int], "rate": list[float] | None, "name": str}


def load(content, name="topology/mine", suffix=".yaml"):
    path = Path("conf", name + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    source = UserFiles("user", "user://conf")
    group, _, option = name.rpartition("/")
    assert source.list(group, None) == [option]
    return OmegaConf.to_container(source.load_config(f"{name}.yaml").config)


def mended(line):
    return load_values(Path("file"), f"name: 1,5\n{line}\n", TYPES, "")


@pytest.mark.parametrize(
    "content",
    [
        ROLE.replace("\n", "\r\n").encode("utf-16"),
        f"# café\n{ROLE}".encode("cp1252"),
        f"Our prefill settings (March)\n\n{ROLE}",
        f"```yaml\n{ROLE}```\n",
        ROLE.replace(" ", "\u00a0"),
        ROLE.replace("0.85", "0,85").replace("prefill", "PREFILL"),
        "prefill: {workers: 2, gpu_memory_utilization: 0,85, args: {Some-Flag: '0,5'}}",
    ],
)
def test_a_file_reads_the_same_however_it_is_spelled(content):
    assert load(content) == yaml.safe_load(ROLE)


def test_gzip():
    assert load(gzip.compress(ROLE.encode()), suffix=".yaml.gz") == yaml.safe_load(ROLE)


def test_keys_are_typed_by_the_files_package():
    content = "Title\n# @package _global_\nload:\n  concurrency: 1;2;4\nworkload: {api: Chat}\n"
    assert load(content, "experiment/mine") == {"load": {"concurrency": [1, 2, 4]}, "workload": {"api": "chat"}}


@pytest.mark.parametrize("key", ["args", "env", "headers", "header_env", "extra_body", "hydra"])
def test_other_programs_keys_stay_as_they_are(key):
    assert mended(f"{key.upper()}:\n  Isl: 1,024\n  isl: 0,5")[key] == {"Isl": "1,024", "isl": "0,5"}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("isl: 1,024", 1024),
        ("isl: 1 024", 1024),
        ("isl: 0100", 100),
        ("isl: ${other}", "${other}"),
        ("timeout_s: 1.234,5  # remark", 1234.5),
        ("timeout_s: 1.234", 1.234),
        ("concurrency: 8", [8]),
        ("concurrency: 1,2,4", [1, 2, 4]),
        ("concurrency: 1,024", [1024]),
        ("concurrency: [1,128,256]", [1, 128, 256]),
        ("concurrency: [1, # few\n  8]", [1, 8]),
        ("concurrency: []", []),
        ("rate: 0,5", [0.5]),
        ("rate: [0,5; 1,5]", [0.5, 1.5]),
        ("rate: [0.5,1,2]", [0.5, 1, 2]),
        ("rate:\n  - 0,5\n  - 2", [0.5, 2]),
    ],
)
def test_numbers_with_one_reading(line, value):
    assert mended(line) == {"name": "1,5", line.partition(":")[0]: value}


@pytest.mark.parametrize(
    "line",
    [
        "isl: 1,000",
        "isl: 2.000",
        "timeout_s: 1,024",
        "concurrency: 1,128",
        "concurrency: 64 128",
        "concurrency: [1,024]",
        "concurrency: [512, 1,280]",
        "rate: 1,5",
        "rate: [0,5]",
        "rate: [1,5, 2,5]",
    ],
)
def test_numbers_with_two_readings_are_refused(line):
    with pytest.raises(BadInput, match=r"file, line 2: .* may be"):
        mended(line)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"workers 2\n{ROLE}", "line 1: 'workers 2' is not a key"),
        (f"name=mine\n{ROLE}", "line 1: 'name=mine' is not a key"),
        (f"Title\n{ROLE}Prefill: {{}}\n", "line 6: found duplicate key"),
        ("a: &a [*a]\n", "limit of 20,000 values"),
        ("a: " + "[" * 600, "cannot be read"),
        (gzip.compress(b"#" * 2**21, mtime=0), "limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused(content, words):
    with pytest.raises(BadInput, match=words):
        load(content)


def test_reading_a_config_needs_no_heavy_import():
    code = "import sys, orchestrator.config.sources; assert not {'numpy', 'pandas', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
