from tests.rigs.engines.engine_grids import *  # noqa: F403
