"""Meta-RL for language agents that adapt."""
