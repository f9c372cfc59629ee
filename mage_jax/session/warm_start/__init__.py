"""The supervised phase before step 1, and the examples that it learns from."""
