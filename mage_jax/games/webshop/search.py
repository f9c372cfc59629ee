"""BM25 search that ranks as WebShop's Lucene index does.

The `bm25s` package would serve, but importing it starts JAX, which would claim the accelerator
from inside the game worker.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np

from mage_jax.games.webshop.catalogue import Product

_K1 = 0.9
_B = 0.4

# Lucene's default list for English.
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be but by for if in into is it no not of on or such that the their "
        "then there these they this to was will with",
    )
)

# Unicode's word boundaries: "o'neil", "u.s.a" and "1,299.50" are one word each.
_WORD = re.compile(r"\w+(?:(?:(?<=[^\W\d])['’.:](?=[^\W\d])|(?<=\d)['’.,;](?=\d))\w+)*")


def words(text: str) -> list[str]:
    """The words of `text` in lower case, without possessive endings and stop words."""
    found = (word.removesuffix("'s").removesuffix("’s") for word in _WORD.findall(text.lower()))
    return [word for word in found if word not in _STOP_WORDS]


class Index:
    """Scores a product by the sum, over the query's stems, of

        ln(1 + (N − n + ½) / (n + ½)) · f / (f + k1 · (1 − b + b · length / mean length))

    where n of the N products have the stem, and this one has it f times.
    """

    def __init__(self, products: Sequence[Product]) -> None:
        import Stemmer  # Optional, so that its absence can be explained first.

        self._products = products
        self._stemmer = Stemmer.Stemmer("porter")
        postings = collections.defaultdict(list)
        lengths = np.zeros(len(products))
        for number, product in enumerate(products):
            stems = self._stems(_searchable_text(product))
            lengths[number] = len(stems)
            for stem, count in collections.Counter(stems).items():
                postings[stem].append((number, count))
        saturation = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1))
        self._weights = {}
        for stem, pairs in postings.items():
            numbers, counts = np.array(pairs).T
            rarity = np.log1p((len(products) - len(pairs) + 0.5) / (len(pairs) + 0.5))
            self._weights[stem] = numbers, rarity * counts / (counts + saturation[numbers])

    def search(self, query: str, limit: int) -> tuple[Product, ...]:
        """The best products that share a stem with `query`. Ties keep the catalogue's order."""
        scores = np.zeros(len(self._products))
        for stem in self._stems(query):
            if stem in self._weights:
                numbers, weights = self._weights[stem]
                scores[numbers] += weights
        best = np.argsort(-scores, kind="stable")[:limit]
        return tuple(self._products[number] for number in best if scores[number] > 0)

    def _stems(self, text: str) -> list[str]:
        return self._stemmer.stemWords(words(text))


def _searchable_text(product: Product) -> str:
    options = [f"{name}: {', '.join(values)}" for name, values in product.options]
    return " ".join([product.title, product.description, *product.bullets[:1], *options])
