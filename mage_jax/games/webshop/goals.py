"""Turns a product's instruction into goals, one for each combination of its options."""

import dataclasses
import itertools
import math
import random

from mage_jax.errors import UserError
from mage_jax.games.webshop.catalogue import Product

_PRICE_STEPS = range(10, 1000, 10)
_MAX_COMBINATIONS = 100_000


@dataclasses.dataclass(frozen=True, slots=True)
class Goal:
    """What a shopper wants.

    Attributes:
      product: The product that the goal was made from. Others can meet it too.
      options: The name and the wanted value of each of that product's options.
    """

    product: Product
    options: tuple[tuple[str, str], ...]
    price_cap: float

    @property
    def description(self) -> str:
        """The instruction without its price."""
        options = ", and ".join(f"{name}: {value}" for name, value in self.options)
        return self.product.instruction + (f" with {options}" if options else "")

    @property
    def instruction(self) -> str:
        if math.isinf(self.price_cap):
            return self.description
        return f"{self.description}, and price lower than {self.price_cap:.2f} dollars"


def goals_of(product: Product) -> list[Goal]:
    if not product.instruction:
        return []
    choices = [[(name, value) for value in values] for name, values in product.options]
    if math.prod(map(len, choices)) > _MAX_COMBINATIONS:
        raise UserError(
            f"The options of the WebShop product '{product.asin}' have over "
            f"{_MAX_COMBINATIONS:,} combinations. Remove some of them, or its instruction."
        )
    price_cap = _price_cap(product)
    return [Goal(product, options, price_cap) for options in itertools.product(*choices)]


def _price_cap(product: Product) -> float:
    """The higher of two of the four steps above the price. The dearest products have no cap."""
    steps = [step for step in _PRICE_STEPS if step > product.price][:4]
    if len(steps) < 2:
        return math.inf
    return max(random.Random(f"cap {product.asin}").sample(steps, 2))
