"""WebShop's score for a purchase (Yao et al., 2022)."""

from collections.abc import Iterable

from mage_jax.games.webshop.catalogue import Product
from mage_jax.games.webshop.goals import Goal
from mage_jax.games.webshop.search import words

# WebShop reads an option as the first of these that it contains, if any.
_COLOURS = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown
    burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee
    cognac copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold
    granite grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon
    leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
    mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal
    rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal
    tiger turquoise violet walnut wheat white wine yellow
""".split()  # noqa: SIM905


def score(goal: Goal, bought: Product, chosen: Iterable[str]) -> float:
    """type factor × (attributes met + options met + price met) / (attributes + options + 1).

    Args:
      chosen: The values of the options that the agent picked.
    """
    # Both sides are read as colours. Reading only one makes some goals impossible to meet.
    chosen = [_as_colour(value) for value in chosen]
    met = [
        *(_has(bought, attribute) for attribute in goal.product.instruction_attributes),
        *(_matches(_as_colour(value), chosen) for _, value in goal.options),
        bought.price <= goal.price_cap,
    ]
    return _type_factor(goal.product, bought) * sum(met) / len(met)


def _has(product: Product, attribute: str) -> bool:
    texts = product.title, " ".join(product.bullets), product.description
    return _matches(attribute, product.attributes) or any(
        attribute.lower() in text.lower() for text in texts
    )


def _matches(wanted: str, candidates: Iterable[str]) -> bool:
    from rapidfuzz import fuzz, utils  # Optional, so that its absence can be explained first.

    # The ratio ignores punctuation, and so is 0 for equal texts that hold nothing else.
    return any(
        wanted == candidate
        or round(fuzz.token_set_ratio(wanted, candidate, processor=utils.default_process)) > 85
        for candidate in candidates
    )


def _as_colour(value: str) -> str:
    return next((colour for colour in _COLOURS if colour in value), value)


def _type_factor(wanted: Product, bought: Product) -> float:
    """How far `bought` is the right kind of thing.

    The original compares the titles' nouns, as spaCy tags them. This compares all their words but
    stop words, which needs no model.
    """
    wanted_words = words(wanted.title)
    shared = set(wanted_words).intersection(words(bought.title))
    overlap = len(shared) / len(wanted_words) if wanted_words else 0.2
    if overlap == 0:
        return 0.0
    if overlap < 0.1:
        return 0.1
    same_query = wanted.query != "" and wanted.query == bought.query
    related = same_query or len(wanted.categories & bought.categories) >= 2 or overlap > 0.2
    return 1.0 if related else 0.5
