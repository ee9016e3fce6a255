import pytest

from tests.rigs.planning import VLLM_DRY_RUN, job_for, refusal_for


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("accuracy.tasks=[gsm8k]", "-m pip install 'lm-eval[api]'"),
        ("accuracy.tasks=[gsm8k] accuracy.python=/no/python", "/no/python is not a program"),
        ("accuracy.tasks=[mine.yaml]", "there is no file mine.yaml"),
    ],
)
def test_tasks_that_cannot_be_run_are_refused_before_the_launch(line, words, monkeypatch, tmp_path):
    (tmp_path / "aiohttp.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert words in str(refusal_for(f"engine=sim {line}"))


def test_the_context_has_room_for_the_tasks():
    line = f"{VLLM_DRY_RUN} workload.isl=100 workload.osl=10"
    assert job_for(line).config.model.max_len < 4096 <= job_for(line, "accuracy.tasks=[gsm8k]").config.model.max_len
