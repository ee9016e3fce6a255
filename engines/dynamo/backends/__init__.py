"""What runs under Dynamo."""

from engines.dynamo.backends.base import Backend
from engines.dynamo.backends.mocker import MockerBackend
from engines.dynamo.backends.sglang import SglangBackend
from engines.dynamo.backends.trtllm import TrtllmBackend
from engines.dynamo.backends.vllm import VllmBackend

BACKENDS: dict[str, type[Backend]] = {
    "vllm": VllmBackend,
    "sglang": SglangBackend,
    "trtllm": TrtllmBackend,
    "mocker": MockerBackend,
}
