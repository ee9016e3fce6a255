"""Workloads, the load generator, metrics, audits and the run folder."""
