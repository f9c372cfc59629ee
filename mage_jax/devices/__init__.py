"""Hosts, meshes, the placement of a model on them, and whether it fits."""
