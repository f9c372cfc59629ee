"""`mage-jax report`: one HTML page about one run or several. Nothing here imports JAX."""
