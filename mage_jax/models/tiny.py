"""The embedded model: a small Qwen3, with a tokenizer made for the game at hand.

Each frequent phrase of the game's prompts is one token, so that the tiny model reads the same
English as a pretrained one, in a fifth of the tokens. Other text falls back to words and letters.
"""

import collections
import re
import string
from collections.abc import Iterable

import tokenizers

from mage_jax.config.sections.model import TinySettings
from mage_jax.errors import UserError
from mage_jax.models.architecture import Architecture
from mage_jax.tokens.chat import ChatFormat

_PHRASE = re.compile(r"[^\n.:;?!]*[.:;?!]+[ \n]?|[^\n.:;?!]*\n")
_WORD = re.compile(r"\w\w+ ?|[^\s][ \n]")
_MOST_PHRASES, _MOST_WORDS = 512, 256
_STOP, _REPLY, _UNKNOWN = "<|end|>", "<|reply|>", "\ufffd"


def tiny_architecture(tiny: TinySettings, vocabulary: int) -> Architecture:
    if tiny.width % (2 * tiny.heads):
        raise UserError("model.tiny.width must be a multiple of twice model.tiny.heads.")
    return Architecture(
        family="qwen3",
        vocabulary=-(-vocabulary // 32) * 32,
        layers=tiny.layers,
        width=tiny.width,
        mlp_width=2 * tiny.width,
        heads=tiny.heads,
        kv_heads=tiny.heads,
        head_size=tiny.width // tiny.heads,
        max_positions=2**21,
        tied_embeddings=False,
        rope_theta=1e3,
    )


def tiny_chat(lines: Iterable[str], words: Iterable[str]) -> ChatFormat:
    """A tokenizer for prompts like `lines`, in which each of `words` is a token."""
    text = "".join(line + "\n" for line in lines)
    phrases = collections.Counter(_PHRASE.findall(text))
    frequent = [phrase for phrase, _ in phrases.most_common(_MOST_PHRASES)]
    # Words serve only where whole phrases cannot cover the text.
    rest = "".join(sorted(phrases.keys() - set(frequent)))
    common = collections.Counter(_WORD.findall(rest)).most_common(_MOST_WORDS)
    letters = sorted(set(text + string.digits + string.ascii_letters + string.punctuation + " \n"))
    pieces = dict.fromkeys([_UNKNOWN, *letters, *words, *frequent, *(word for word, _ in common)])
    # With equal scores, a unigram model spells a text in the fewest pieces.
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([_STOP, _REPLY])
    stop_tokens = (tokenizer.get_vocab()[_STOP],)
    return ChatFormat(tokenizer.to_str(), "", _REPLY, stop_tokens, ("", _STOP), (_REPLY, _STOP))
