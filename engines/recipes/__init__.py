"""Turns the engine commands in another launcher's recipe into pdrun's settings."""
