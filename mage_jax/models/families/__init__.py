"""What sets the families of models apart, and how their `config.json` says so. It needs no JAX."""
