"""Tunix's side of the benchmark: its own sampler, on its Llama model."""

import json
import time

import jax.numpy as jnp
from tunix.generate import sampler as sampling
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params

from benchmarks.compiling import compile_clock
from benchmarks.work import Job, Result, Sample, serve


class Numerals:
    """A tokenizer for token ids written out, since the sampler takes text."""

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def bos_id(self) -> None:
        return None

    def eos_id(self) -> int:
        return -1

    def pad_id(self) -> int:
        return 0


def sample(job: Job) -> Result:
    """Compile time is taken off a cold run. Any that overlaps with its work counts for Tunix."""
    work, stated = job.work, json.loads((job.folder / "config.json").read_text())
    assert isinstance(work, Sample)
    config = llama.ModelConfig(
        num_layers=stated["num_hidden_layers"],
        vocab_size=stated["vocab_size"],
        embed_dim=stated["hidden_size"],
        hidden_dim=stated["intermediate_size"],
        num_heads=stated["num_attention_heads"],
        head_dim=stated["hidden_size"] // stated["num_attention_heads"],
        num_kv_heads=stated["num_key_value_heads"],
        rope_theta=stated.get("rope_parameters", stated)["rope_theta"],
        norm_eps=stated["rms_norm_eps"],
        weight_tying=stated["tie_word_embeddings"],
    )
    dtype = jnp.dtype(job.dtype)
    model = params.create_model_from_safe_tensors(str(job.folder), config, dtype=dtype)
    width, tokenizer = max(map(len, work.prompts)), Numerals()
    cache = sampling.CacheConfig(
        width + work.new_tokens, config.num_layers, config.num_kv_heads, config.head_dim
    )
    sampler = sampling.Sampler(model, tokenizer, cache)
    texts = [tokenizer.decode(list(prompt)) for prompt in work.prompts for _ in range(work.copies)]
    with compile_clock() as compiled:
        started = time.perf_counter()
        output = sampler(texts, work.new_tokens, width, temperature=1.0, top_p=1.0)
        seconds = time.perf_counter() - started
    sampled = sum(len(tokens) for tokens in output.tokens)
    return Result(seconds - compiled(), compiled(), {"sampled": sampled})


if __name__ == "__main__":
    serve(sample=sample)
