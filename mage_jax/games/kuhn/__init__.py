"""Kuhn poker: three cards, one round of betting, and exact yardsticks."""

from mage_jax.games.kuhn.game import PAPER_POOL, Kuhn

__all__ = ["PAPER_POOL", "Kuhn"]
