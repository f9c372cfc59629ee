"""Packing, the losses and the update."""
