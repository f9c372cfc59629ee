"""Returns, advantages, packing, the loss and the sharded update."""
