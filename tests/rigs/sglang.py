from tests.rigs.engines.sglang import *  # noqa: F403
