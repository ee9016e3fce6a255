"""The commands: compose a config, check it, plan it, launch it and measure it."""
