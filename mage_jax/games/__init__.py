"""Rules, texts and scripted opponents. Nothing here imports JAX."""
