"""Model, hardware and topology types, one adapter per engine, the proxy and the simulator."""
