import json
from contextlib import nullcontext
from types import SimpleNamespace

from engines.hf_config import read_weight_format
from engines.model import Model
from orchestrator.facts import hub


def test_a_modelopt_checkpoints_format_is_known_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    files = {"config.json": {}, "hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}

    def download(path, name, revision):
        (tmp_path / name).write_text(json.dumps(files[name]))
        return tmp_path / name

    monkeypatch.setattr(hub, "_explaining", lambda path: nullcontext(SimpleNamespace(hf_hub_download=download)))
    assert read_weight_format(hub.read_checkpoint(Model(path="nvidia/model-FP4")).config) == "nvfp4"
