"""A record for each family of models that the decoder can run."""

import dataclasses
from typing import Literal

from mage_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Norms:
    """The names of the norms before and after a block, or None where it has none."""

    before: str | None = None
    after: str | None = None


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family's layers differ from Llama's, whatever the size of the model.

    Attributes:
      class_name: Its causal language model in transformers.
      qkv_biases: Whether the projections to queries, keys and values have biases.
      qk_norm: Whether queries and keys are normalised over each head, or over all heads at once.
      centred_norms: Whether a norm multiplies by 1 + weight.
      scaled_embeddings: Whether embeddings are multiplied by √width.
      activation: The MLP's gate, under its name in transformers.
      activation_key: The entry of `config.json` that names it.
      windows: The layers that a `sliding_window` applies to: all, or those in `layer_types`.
      sliding_rope: Whether layers with a window have rotary settings of their own.
      extra_keys: Entries of `config.json` that this family reads and the others ignore.
    """

    class_name: str
    qkv_biases: bool = False
    qk_norm: Literal["head", "all"] | None = None
    attention_norms: Norms = Norms(before="input_layernorm")
    mlp_norms: Norms = Norms(before="post_attention_layernorm")
    centred_norms: bool = False
    scaled_embeddings: bool = False
    activation: str = "silu"
    activation_key: str = "hidden_act"
    windows: Literal["all", "listed"] | None = None
    sliding_rope: bool = False
    extra_keys: tuple[str, ...] = ()


_OLMO2 = Family(
    "Olmo2ForCausalLM",
    qk_norm="all",
    attention_norms=Norms(after="post_attention_layernorm"),
    mlp_norms=Norms(after="post_feedforward_layernorm"),
)

# By the `model_type` of their `config.json`.
FAMILIES = {
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        qk_norm="head",
        attention_norms=Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        centred_norms=True,
        scaled_embeddings=True,
        activation="gelu_pytorch_tanh",
        activation_key="hidden_activation",
        windows="listed",
        sliding_rope=True,
        extra_keys=("query_pre_attn_scalar",),
    ),
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", windows="all"),
    "olmo2": _OLMO2,
    "olmo3": dataclasses.replace(
        _OLMO2, class_name="Olmo3ForCausalLM", windows="listed", sliding_rope=True
    ),
    "qwen2": Family("Qwen2ForCausalLM", qkv_biases=True, windows="listed"),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm="head", windows="listed"),
    "smollm3": Family("SmolLM3ForCausalLM", windows="listed", extra_keys=("no_rope_layers",)),
}
# Models that also see images. Their `text_config` is of a family above, and only that part is run.
MULTIMODAL = ("gemma3",)


def check_supported(model_type: object) -> None:
    """Refuses a `model_type` that the decoder cannot run, and lists those that it can."""
    supported = sorted([*FAMILIES, *MULTIMODAL])
    if model_type not in supported:
        raise UserError(
            f"Models of type '{model_type}' are not supported. These are: {', '.join(supported)}."
        )
