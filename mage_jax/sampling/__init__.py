"""The KV cache, the scheduler and the decode loop."""
