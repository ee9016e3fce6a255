"""Fits the cost model to measurements, and says how far its predictions can be trusted."""
