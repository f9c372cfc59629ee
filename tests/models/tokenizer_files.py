"""Small tokenizers of the two kinds that chat models have, and a model folder without weights."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

CONTROL = ["<doc_end>", "<turn_end>", "<user>", "<bot>", "<system>", "<unk>"]
DOC_END, TURN_END = 0, 1
TEMPLATE = (
    "{% for m in messages %}"
    "{{ {'user': '<user>', 'assistant': '<bot>', 'system': '<system>'}[m.role] }}"
    "{{ m.content }}<turn_end>"
    "{% endfor %}<bot>"
)
_TEXT = ["You hold the King.\n\nYou pass. They bet.  A bet\nEpisode 1:\n\n"] * 5


def _trained(tokenizer, alphabet, size):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CONTROL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_TEXT, trainer)
    return tokenizer


def byte_level(add_prefix_space=False):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return _trained(tokenizer, pre_tokenizers.ByteLevel.alphabet(), 300)


def sentencepiece(scheme="first"):
    """It puts a space before a text. With "always" or "legacy", also after each control token."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()  # Keeps merges within words.
    _trained(tokenizer, [chr(code) for code in (10, *range(33, 127))], 150)
    if scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return tokenizer


def write_tokenizer(folder, tokenizer, template=TEMPLATE, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<turn_end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    (folder / "chat_template.jinja").write_text(template)


def model_folder(folder, tokenizer, template=TEMPLATE, **settings):
    write_tokenizer(folder, tokenizer, template, **settings)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return folder
