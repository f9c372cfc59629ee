"""`mage-jax serve`: a trained agent behind OpenAI's protocol, with a memory for each user."""
