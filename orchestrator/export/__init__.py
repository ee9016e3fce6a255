"""A run folder as Kubernetes manifests."""
