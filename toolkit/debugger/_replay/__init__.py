"""Recomputing tensors from a graph and its inputs."""
