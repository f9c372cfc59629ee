"""Players, prompts, the meta-episode, and the worker processes that run it. No JAX."""
