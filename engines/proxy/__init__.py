"""The built-in router. It copies token streams and never parses them."""
