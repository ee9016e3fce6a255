from tests.rigs.engines.grids import *  # noqa: F403
