"""The meta-episode loop, its prompts, and the process that runs it. Nothing here imports JAX."""
