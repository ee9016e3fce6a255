"""What is particular to Slurm: asking it about the cluster and a job, sizing a request, and submitting it."""
