import gzip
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


def test_a_packed_file_reads_like_a_plain_one():
    assert load(gzip.compress(ROLE.encode()), suffix=".yaml.gz") == yaml.safe_load(ROLE)


def test_text_arrives_as_it_was_typed():
    env = {"CACHE": "no", "CUDA": "12.10", "MASK": "0755", "WALL": "2:00:00", "PRICE": "€5"}
    content = "name: 1.10\nagg:\n  eager: no\n  env:\n" + "".join(f"    {name}: {env[name]}\n" for name in env)
    assert load(content) == {"name": "1.10", "agg": {"eager": False, "env": env}}


def test_a_clock_time_is_never_a_number_in_base_60():
    site = {"time_min": "2:00:00", "sbatch": {"time-min": "1:30:00"}}
    assert load("time_min: 2:00:00\nsbatch:\n  time-min: 1:30:00\n", "launcher/site") == site


def test_numbers_and_booleans_for_an_engine_stay_such():
    content = "extra_body: {top_k: 5, top_p: 0.90, min_p: 1e-3, echo: no, stop: ['1', null], a: {b: true}}"
    body = {"top_k": 5, "top_p": 0.9, "min_p": 0.001, "echo": False, "stop": ["1", None], "a": {"b": True}}
    assert load(content, "workload/mine") == {"extra_body": body}


def test_a_map_overrides_what_it_merges_in():
    content = "prefill: &role {tp: 2, workers: 1}\ndecode: {<<: *role, workers: 3}"
    assert load(content)["decode"] == {"tp": 2, "workers": 3}


def test_the_package_is_found_below_a_document_marker():
    content = "---\n# @package _global_\nload: {concurrency: 1;2}\n"
    assert load(content, "experiment/mine") == {"load": {"concurrency": [1, 2]}}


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
def test_numbers_with_one_reading_are_read(line, value):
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
        ("a: &a [*a]\n", "nested too deeply"),
        (f"a: &a {[1] * 200}\nb: [{'*a, ' * 200}]", "limit of 20,000 values"),
        ("a: " + "[" * 600, "nested too deeply"),
        (gzip.compress(b"#" * 2**21, mtime=0), "limit of 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(content, words):
    with pytest.raises(BadInput, match=words):
        load(content)
