"""Games that run on OpenSpiel, and opponents and solvers for them."""
