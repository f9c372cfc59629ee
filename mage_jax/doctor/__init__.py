"""`mage-jax doctor`: whether this machine or pod can train, and how fast."""
