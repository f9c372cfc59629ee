"""Opens a config or a run, and gives every command its game, weights, policies and runner."""
