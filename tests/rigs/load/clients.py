"""What a user's own client would do with a served deployment."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

client = httpx.Client(trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


def samples(url):
    return [
        sample
        for family in text_string_to_metric_families(client.get(f"{url}/metrics").text)
        for sample in family.samples
    ]


def metric(url, name, **labels):
    return sum(s.value for s in samples(url) if s.name == f"vllm:{name}" and labels.items() <= s.labels.items())


def prompt_tokens(url, source):
    return metric(url, "prompt_tokens_by_source_total", source=source)


def complete(url, prompt, max_tokens=4, **more):
    return client.post(
        f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **more}
    )
