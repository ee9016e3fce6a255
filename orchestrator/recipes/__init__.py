"""Reads the deployments that were written for other launchers, and writes each as an experiment file."""
