"""What SGLang's bench_serving appends to its output file. Even with --output-details it has no request's start."""

from pathlib import Path
from typing import Any

from sweeps.audits.evidence import UNKNOWN, WARNING, Audit
from sweeps.importers.result import LENGTH_TOLERANCE, Result, figure
from sweeps.importers.vllm_bench import asked_level, summary_figures

TOOL = "sglang.bench_serving"
MARKS = ("total_output_tokens_retokenized", "request_throughput")
FOR_REQUESTS = "Measure the server with pdrun endpoint=URL"


def read(path: Path, content: dict[str, Any]) -> list[Result]:
    completed, audits = int(content["completed"]), []
    sent = len(content.get("errors") or ()) or int(content.get("num_prompts") or 0)
    if not sent:
        audits.append(Audit("errors", UNKNOWN, "Without --output-details, the file does not count failed requests."))
    figures = summary_figures(content | {"num_prompts": sent or completed}, e2e="e2e_latency")
    figures["accept_length"] = figure(content.get("accept_length"))
    asked, counted = (figure(content[f"total_output_tokens{ending}"]) or 0 for ending in ("", "_retokenized"))
    if counted < (1 - LENGTH_TOLERANCE) * asked:
        cause = f"Its TPOT and throughput count {asked:,.0f} tokens, and the replies' text has {counted:,.0f}."
        audits.append(Audit("lengths", WARNING, cause))
    server = content["server_info"] if isinstance(content.get("server_info"), dict) else {}
    model = server.get("served_model_name") or server.get("model_path") or ""
    name = str(content["tag"]) if content.get("tag") else None
    return [Result(TOOL, path, str(model), asked_level(content, figures), None, figures, name=name, audits=audits)]
