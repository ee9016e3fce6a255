"""Other load generators' result files, turned into run folders."""
