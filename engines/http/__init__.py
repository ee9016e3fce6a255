"""HTTP/1.1 on asyncio transports and httptools, for the proxy and the simulator.

Both write once per token, where a framework's cost per write would show up in the measurement.
"""
