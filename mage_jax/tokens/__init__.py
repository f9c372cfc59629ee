"""Chat formats, and the requests and responses that cross between the games and the sampler."""
