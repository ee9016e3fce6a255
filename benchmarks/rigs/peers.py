"""Installs the tools that pdrun is compared with, each into its own git-ignored folder at the repository's root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = "openai-community/gpt2"
VERSIONS = {"vllm-rs": "0.35.0", "aiperf": "0.13.0", "guidellm": "0.8.1", "vllm-router": "0.1.17"}
PACKAGES = {
    "vllm-rs": ["--no-deps", f"vllm=={VERSIONS['vllm-rs']}"],  # only the binary inside the wheel is used
    "aiperf": [f"aiperf=={VERSIONS['aiperf']}"],
    "guidellm": [f"guidellm=={VERSIONS['guidellm']}", "torch==2.13.0+cpu"],
    "vllm-router": [f"vllm-router=={VERSIONS['vllm-router']}"],
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
HUB_CACHE = ROOT / ".venv-tokenizer"
# While it is measured, a tool talks to the loopback server alone.
QUIET = NO_TELEMETRY | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(HUB_CACHE), "NO_PROXY": "*", "no_proxy": "*"}
INSTALL_LIMIT_S = 1800


def install(name: str, folder: Path) -> None:
    uv = shutil.which("uv") or shutil.which("uv", path=str(Path(sys.executable).parent))
    if not uv:
        sys.exit(f"Installing {name} needs uv: pip install uv")
    print(f"Installing {name} {VERSIONS[name]} into {folder.name}", file=sys.stderr)
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    # Compiled now, or the peer's first run would be charged for it.
    pip = ["pip", "install", f"--python={folder}", "--compile-bytecode", *(links or ["--torch-backend=cpu"])]
    for arguments in (["venv", "--clear", "--python=3.11", str(folder)], [*pip, *PACKAGES[name]]):
        if subprocess.run([uv, "--quiet", *arguments], timeout=INSTALL_LIMIT_S).returncode:
            sys.exit(f"uv could not install {name}")


def program(name: str) -> str:
    """The path of a peer's executable, installed first if need be."""
    folder = ROOT / f".venv-peer-{name}"
    marker, wanted = folder / "installed", " ".join(PACKAGES[name])
    if not marker.exists() or marker.read_text() != wanted:
        install(name, folder)
        marker.write_text(wanted)
    return str(folder / ("lib/python3.11/site-packages/vllm" if name == "vllm-rs" else "bin") / name)


def tokenizer() -> str:
    """The folder of gpt2's tokenizer. It lies in a hub cache, for the peers that want the model's name instead."""
    marker = HUB_CACHE / "installed"
    if not marker.exists():
        os.environ.update(NO_TELEMETRY)  # read on import
        from huggingface_hub import snapshot_download

        files = ["config.json", "merges.txt", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
        folder = snapshot_download(MODEL, cache_dir=HUB_CACHE, allow_patterns=files)
        # aiperf loads by name, and the hub's client refuses a snapshot that lacks any listed file, weights included.
        shutil.rmtree(Path(folder).parent.parent / "trees", ignore_errors=True)
        marker.write_text(os.path.relpath(folder, HUB_CACHE))
    return str(HUB_CACHE / marker.read_text())
