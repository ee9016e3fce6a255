"""What steps and transfers cost: from the curves of kernels and the fitted overheads to seconds."""
