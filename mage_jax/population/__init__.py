"""Who plays whom: the pool of opponents, matchmaking, membership and ratings."""
