"""Tells a file's schema, and reads its recipes."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.recipes import graph, srt_slurm
from orchestrator.recipes.document import Section, load_documents
from orchestrator.recipes.recipe import Recipe
from orchestrator.recipes.srt_variants import variants

_KINDS = f"give an srt-slurm recipe (model, resources, and backend or roles) or a {graph.KIND}."


def read_recipes(path: Path) -> Iterator[Recipe]:
    documents = [Section(document, str(path)) for document in load_documents(path)]
    for listed in [document for document in documents if document.text("kind") == "List"]:  # as kubectl prints them
        documents += listed.sections("items")
    first = documents[0] if documents else Section({}, str(path))
    if any(document.text("kind") == graph.KIND for document in documents):
        yield from graph.read_graphs(path, documents)
    elif "kind" in first:
        raise first.bad("kind", f"pdrun does not import a {first.text('kind')[:60]!r}.", _KINDS)
    elif not any(key in first for key in srt_slurm.TOP_KEYS):
        cause = "this is not a key of a recipe that pdrun knows." if first.values else "the file is empty."
        raise first.bad(next(iter(first.values), ""), cause, _KINDS)
    else:
        stem = path.name.removesuffix(".gz").rpartition(".")[0] or path.name
        yield from (srt_slurm.read_recipe(*variant) for file in documents for variant in variants(file, stem))
