import json
from types import SimpleNamespace

import huggingface_hub

from engines.model import Model
from orchestrator.facts import hub
from orchestrator.facts.checkpoint import resolve_model
from tests.rigs.checkpoints import PLAIN


def test_a_revisions_format_and_size_are_known_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    files = {"config.json": PLAIN, "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    sizes = dict.fromkeys(files, 99) | {"model.safetensors": 6 * 10**9, "original/model.safetensors": 10**10}

    def download(path, name, revision):
        assert revision == "v2"
        (tmp_path / name).write_text(json.dumps(files[name]))
        return tmp_path / name

    def describe(path, revision, **options):
        assert revision == "v2"
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name, size=size) for name, size in sizes.items()])

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", describe)
    model = resolve_model(Model(path="nvidia/model-FP4", revision="v2"), None)
    assert (model.quantization, model.size()["weight_bytes"], model.known) == ("nvfp4", 6 * 10**9, True)


def test_the_commit_that_was_fetched_becomes_the_revision():
    assert hub.pinned(Model(path="a/b", revision="main"), "/cache/models--a--b/snapshots/12fd").revision == "12fd"
    assert hub.pinned(Model(path="/cache/snapshots/12fd"), "/cache/snapshots/12fd").revision is None


def test_a_download_is_of_the_configs_commit_and_draws_no_bar_of_its_own(tmp_path, monkeypatch, capfd):
    def download(path, revision, tqdm_class, **options):
        assert revision == "12fd"
        tqdm_class(total=10, unit="B").update(5)  # and leaves it open, as the hub does
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *arguments, **options: "/snapshots/12fd/config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert hub.fetch(Model(path="a/b", dummy_weights=True)) == str(tmp_path)
    assert capfd.readouterr().err == ""
