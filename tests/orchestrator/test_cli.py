"""What the command answers without starting a run."""

import pytest

from orchestrator import cli


@pytest.fixture
def answer(capsys):
    def run(line, expect=0):
        try:
            status = cli._dispatch(line.split(), None)
        except SystemExit as answered:
            status = answered.code
        printed = capsys.readouterr()
        assert status == expect, printed
        return printed.err if expect else printed.out

    return run


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--help", "llama70b_fp8"),
        ("report --help", "baseline=PATH"),
        ("calibrate -h", "overwrite=true"),
        ("resume --help", "launcher.time_min"),
        ("topology=1p_1d-tp4 --cfg job -p topology.decode", "tp: 4"),
        ("predict --cfg job -p engine.name", "vllm"),
    ],
)
def test_help_and_the_config_are_printed(answer, line, words):
    assert words in answer(line)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [("pdrun serve model=llama7", "model=llama70b"), ("pdrun workload.isl_", "workload.isl_cached=")],
)
def test_tab_completes_keys_and_presets(answer, monkeypatch, typed, expected):
    monkeypatch.setenv("COMP_LINE", typed)
    assert expected in answer("-sc query=bash").split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serv", "did you mean serve"),
        ("serve -m topology=agg,2agg", "serve keeps one deployment up"),
        ("-m dry_run=true,false", "dry_run applies to the whole multirun"),
        ("report", "no run folder was given"),
    ],
)
def test_a_refusal_has_status_2_and_leaves_nothing(answer, tmp_path, line, words):
    assert words in answer(line, expect=2)
    assert not list(tmp_path.iterdir())
