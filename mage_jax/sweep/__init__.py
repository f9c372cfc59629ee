"""`mage-jax sweep`: a run for each combination of some fields' values."""
