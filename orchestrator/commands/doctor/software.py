"""The engines that are installed, and whether the model can be had."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from engines.adapter import EngineSettings, Needs, find_adapter
from engines.hardware import GIB
from engines.model import Model
from engines.problems import BadInput
from orchestrator.commands.doctor.findings import FAILED, NOTE, OK, Finding
from orchestrator.config.compose import Composer
from orchestrator.config.schema import Config
from orchestrator.facts import hub
from orchestrator.facts.checkpoint import resolve_model
from orchestrator.facts.install import find_install
from orchestrator.preflight.resolve import mounted_folders


def needs_of(settings: EngineSettings) -> Needs | None:
    """None if the settings name no adapter, which preflight explains."""
    adapter = find_adapter(settings)
    return adapter.needs(settings) if adapter else None


def engine_findings(composer: Composer, config: Config) -> Iterator[Finding]:
    """What is wrong with the chosen engine is for its adapter to say, in preflight."""
    chosen, missing = config.engine, []
    engines = {chosen.name: chosen}
    for name in composer.options("engine"):
        preset = composer.preset("engine", name)
        engines.setdefault(name, EngineSettings(name, preset.get("_target_"), backend=preset.get("backend")))
    if config.launcher.container or (config.launcher.setup and not chosen.python):
        source = "its container" if config.launcher.container else "launcher.setup"
        yield Finding(NOTE, f"{engines.pop(chosen.name).name} comes from {source}, which doctor cannot check.")
    wanted = {name: needs for name, settings in engines.items() if (needs := needs_of(settings))}
    packages = sorted({package for needs in wanted.values() for package in needs.packages})
    here = find_install(Needs(("torch", *packages)), chosen.python)  # one start of the interpreter for them all
    for name, needs in wanted.items():
        outcome, opening = (OK, name) if name == chosen.name else (NOTE, f"Also here: {name}")
        on_path = not chosen.python and needs.command and shutil.which(needs.command)
        install = find_install(needs, None) if on_path else here
        if not needs.packages:
            yield Finding(outcome, f"{opening}, which needs no install.")
        elif needs.packages[0] in install.versions:
            versions = ", ".join(f"{p} {install.versions[p]}" for p in needs.packages if p in install.versions)
            yield Finding(outcome, f"{opening} ({versions}), for {install.python}.")
        else:
            missing.append(name)
    if missing:
        where = f"for {here.python}" if chosen.python else "beside pdrun or on PATH (engine.python looks elsewhere)"
        yield Finding(NOTE, f"Not installed {where}: {', '.join(missing)}.")


def model_findings(config: Config) -> Iterator[Finding]:
    """No weights are downloaded. Raises BadInput if they could not be."""
    needs, model = needs_of(config.engine), resolve_model(config.model, None, mounts=mounted_folders(config))
    path, files = model.path or "", needs.model_files if needs else "weights"
    if files == "none" or hub.needs_no_files(model):
        yield Finding(OK, f"{model.name} is built from its shape, and needs no files.")
        return
    model = replace(model, dummy_weights=model.dummy_weights or files == "tokenizer")
    if hub.is_folder(path):
        yield Finding(OK, f"{hub.fetch(model)} holds {'the config' if model.dummy_weights else 'all the weights'}.")
    elif not model.dummy_weights and _is_cached(model):
        yield Finding(OK, f"{path} is in the hub's cache, with all its weights.")
    else:
        hub.check_access(model)
        yield Finding(OK, f"{path} can be downloaded from the hub.")
        if not model.dummy_weights:
            yield _room_for(model)


def _is_cached(model: Model) -> bool:
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(BadInput, ValueError):  # the second for a name that is no hub id
        config_file = try_to_load_from_cache(model.path or "", "config.json", revision=model.revision)
        return isinstance(config_file, str) and bool(hub.fetch(replace(model, path=str(Path(config_file).parent))))
    return False


def _room_for(model: Model) -> Finding:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    size = replace(model, quantization=model.checkpoint_format, dtype="auto").loaded_bytes()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    text = f"Its weights are about {size / GIB:,.1f} GiB to download, and {cache} has {free / GIB:,.1f} GiB free."
    if size > free:
        return Finding(FAILED, text, "export HF_HOME to a larger disk, or set model.dummy_weights=true.")
    return Finding(OK, text)
