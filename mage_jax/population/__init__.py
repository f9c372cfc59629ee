"""The pool of opponents, matchmaking, ratings and the snapshot store."""
