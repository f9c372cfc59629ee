"""The shape of a model, read from and written to Hugging Face's `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mage_jax.errors import UserError
from mage_jax.models.families import (
    FAMILIES,
    Family,
    Rope,
    Scaling,
    YarnScaling,
    check_supported,
    read_rope,
    write_rope,
    write_scaling,
)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_UNSUPPORTED_KEYS = (
    *("attention_bias", "mlp_bias", "quantization_config", "use_bidirectional_attention"),
    *("attn_logit_softcapping", "final_logit_softcapping", "transformers_weights"),
)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The sizes of a model, and the kind of each layer.

    Attributes:
      family: A key of `FAMILIES`.
      sliding_layers: The layers that see only the last `window` tokens.
      sliding_rope: Their rotary settings, if they have their own.
      unrotated_layers: The layers that have no rotary embedding.
      score_divisor: Attention scores are divided by its root. None stands for `head_size`.
      embedding_multiplier, residual_multiplier: Scale the embeddings, and each block's output.
      logit_divisor: Divides the logits.
    """

    family: str
    vocabulary: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    tied_embeddings: bool = True
    norm_epsilon: float = 1e-6
    rope_theta: float = 1e6
    rope_scaling: Scaling | None = None
    window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    sliding_rope: Rope | None = None
    unrotated_layers: tuple[int, ...] = ()
    score_divisor: float | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logit_divisor: float = 1.0

    @property
    def traits(self) -> Family:
        """The record of its family."""
        return FAMILIES[self.family]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """How many tokens a query of each layer sees, with its own; None for all before it."""
        return tuple(self.window if n in self.sliding_layers else None for n in range(self.layers))

    @property
    def ropes(self) -> tuple[Rope | None, ...]:
        """The rotary settings of each layer; None where queries and keys are not rotated."""
        usual = Rope(self.rope_theta, self.rope_scaling)
        special = dict.fromkeys(self.sliding_layers, self.sliding_rope or usual)
        return tuple(
            None if layer in self.unrotated_layers else special.get(layer, usual)
            for layer in range(self.layers)
        )

    @property
    def layer_parameters(self) -> int:
        """The weights in the matrices of all layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.mlp_width)


def _qwen3(layers: int, width: int, mlp_width: int, heads: int) -> Architecture:
    return Architecture("qwen3", 151936, layers, width, mlp_width, heads, 8, 128, 40960)


# Lets `plan` and trials on random weights work without a network.
KNOWN = {
    "Qwen/Qwen3-0.6B": _qwen3(28, 1024, 3072, 16),
    "Qwen/Qwen3-1.7B": _qwen3(28, 2048, 6144, 16),
    "Qwen/Qwen3-4B": _qwen3(36, 2560, 9728, 32),
    "HuggingFaceTB/SmolLM3-3B": Architecture(
        *("smollm3", 128256, 36, 2048, 11008, 16, 4, 128, 65536),
        rope_theta=5e6,
        unrotated_layers=tuple(range(3, 36, 4)),
    ),
    "mistralai/Mistral-7B-Instruct-v0.3": Architecture(
        *("mistral", 32768, 32, 4096, 14336, 32, 8, 128, 32768),
        tied_embeddings=False,
        norm_epsilon=1e-5,
    ),
    "ibm-granite/granite-4.0-350m": Architecture(
        *("granitemoehybrid", 100352, 28, 1024, 2048, 16, 4, 64, 32768),
        norm_epsilon=1e-5,
        rope_theta=1e7,
        score_divisor=4096,
        embedding_multiplier=12,
        residual_multiplier=0.263,
        logit_divisor=4,
    ),
    "google/gemma-3-1b-it": Architecture(
        *("gemma3_text", 262144, 26, 1152, 6912, 4, 1, 256, 32768),
        window=512,
        sliding_layers=tuple(layer for layer in range(26) if layer % 6 != 5),
        sliding_rope=Rope(1e4),
        score_divisor=256,
    ),
    "allenai/OLMo-2-0425-1B-Instruct": Architecture(
        *("olmo2", 100352, 16, 2048, 8192, 16, 16, 128, 4096),
        tied_embeddings=False,
        rope_theta=5e5,
    ),
    "allenai/Olmo-3-7B-Instruct": Architecture(
        *("olmo3", 100278, 32, 4096, 11008, 32, 32, 128, 65536),
        tied_embeddings=False,
        rope_theta=5e5,
        rope_scaling=YarnScaling(8.0, 8192, attention_factor=1.2079441541679836),
        window=4096,
        sliding_layers=tuple(layer for layer in range(32) if layer % 4 != 3),
        sliding_rope=Rope(5e5),
    ),
}


def from_config(config: Mapping[str, Any]) -> Architecture:
    """Reads a config that leaves nothing to defaults, and refuses what the decoder cannot run.

    `to_config` writes such a config, and so do the config classes of transformers.
    """
    check_supported(config.get("model_type"))
    family = FAMILIES[config["model_type"]]
    for key in _UNSUPPORTED_KEYS:
        if config.get(key):
            raise UserError(f"Models that set {key} are not supported.")
    try:
        if (activation := config[family.activation_key]) != family.activation:
            raise UserError(f"The activation '{activation}' is not supported.")
        width, heads = config["hidden_size"], config["num_attention_heads"]
        extra = {key: config[key] for key in family.extra_keys}
        ropes = config["rope_parameters"]
        rope = read_rope(ropes[_FULL] if family.sliding_rope else ropes)
        rotated = extra.get("no_rope_layers", ())  # Despite its name, 1 marks a rotated layer.
        multiplier = extra.get("attention_multiplier")
        return Architecture(
            family=config["model_type"],
            vocabulary=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=width,
            mlp_width=_read_mlp_width(config, family),
            heads=heads,
            kv_heads=config["num_key_value_heads"],
            head_size=config.get("head_dim") or width // heads,
            max_positions=config["max_position_embeddings"],
            tied_embeddings=config["tie_word_embeddings"],
            norm_epsilon=config["rms_norm_eps"],
            rope_theta=rope.theta,
            rope_scaling=rope.scaling,
            window=config.get("sliding_window") if family.windows else None,
            sliding_layers=_read_sliding_layers(config, family),
            sliding_rope=read_rope(ropes[_SLIDING]) if family.sliding_rope else None,
            unrotated_layers=tuple(layer for layer, flag in enumerate(rotated) if not flag),
            score_divisor=multiplier**-2 if multiplier else extra.get("query_pre_attn_scalar"),
            embedding_multiplier=extra.get("embedding_multiplier", 1.0),
            residual_multiplier=extra.get("residual_multiplier", 1.0),
            logit_divisor=extra.get("logits_scaling", 1.0),
        )
    except KeyError as error:
        raise UserError(f"The model's config.json lacks {error}.") from error


def _read_mlp_width(config: Mapping[str, Any], family: Family) -> int:
    """A fused MLP is Granite 4's, whose `model_type` also covers models that we cannot run."""
    if not family.fused_mlp:
        return config["intermediate_size"]
    is_dense = (
        set(config["layer_types"]) <= {"attention", _FULL} and not config["num_local_experts"]
    )
    if not is_dense or config["position_embedding_type"] != "rope":
        raise UserError(
            "Only Granite 4's dense models are supported: those without '-h-' in their name, which"
            " have no Mamba layers or experts."
        )
    return config["shared_intermediate_size"]


def _read_sliding_layers(config: Mapping[str, Any], family: Family) -> tuple[int, ...]:
    window = config.get("sliding_window")
    types = []
    if family.windows == "listed":
        types = config.get("layer_types", [])
    elif family.windows == "all" and window is not None:
        types = [_SLIDING] * config["num_hidden_layers"]
    if others := set(types) - {_FULL, _SLIDING}:
        raise UserError(f"Layers of type '{min(others)}' are not supported.")
    if _SLIDING in types and (window or 0) < 1:
        raise UserError(f"The model has sliding layers, but its sliding_window is {window}.")
    return tuple(layer for layer, name in enumerate(types) if name == _SLIDING)


def to_config(architecture: Architecture) -> dict[str, Any]:
    """A config that transformers 4 and 5 both read."""
    family, layers = architecture.traits, range(architecture.layers)
    extra = {
        "no_rope_layers": [int(layer not in architecture.unrotated_layers) for layer in layers],
        "query_pre_attn_scalar": architecture.score_divisor or architecture.head_size,
        "attention_multiplier": (architecture.score_divisor or architecture.head_size) ** -0.5,
        "embedding_multiplier": architecture.embedding_multiplier,
        "residual_multiplier": architecture.residual_multiplier,
        "logits_scaling": architecture.logit_divisor,
    }
    dense_granite = {
        "shared_intermediate_size": architecture.mlp_width,
        "layer_types": ["attention" for _ in layers],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "mamba_n_heads": 1,  # Unused, but it has to divide the width.
    }
    return {
        "architectures": [family.class_name],
        "model_type": architecture.family,
        "vocab_size": architecture.vocabulary,
        "num_hidden_layers": architecture.layers,
        "hidden_size": architecture.width,
        "intermediate_size": architecture.mlp_width,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_size,
        family.activation_key: family.activation,
        "max_position_embeddings": architecture.max_positions,
        "tie_word_embeddings": architecture.tied_embeddings,
        "rms_norm_eps": architecture.norm_epsilon,
        "pad_token_id": None,  # A family's default may lie beyond this vocabulary.
        **_write_ropes(architecture),
        **_write_windows(architecture),
        **{key: extra[key] for key in family.extra_keys},
        **(dense_granite if family.fused_mlp else {}),
    }


def _write_ropes(architecture: Architecture) -> dict[str, Any]:
    rope = Rope(architecture.rope_theta, architecture.rope_scaling)
    old = {"rope_theta": rope.theta, "rope_scaling": write_scaling(rope.scaling)}
    if not architecture.traits.sliding_rope:
        return old | {"rope_parameters": write_rope(rope)}
    sliding = architecture.sliding_rope or rope
    by_type = {_FULL: write_rope(rope), _SLIDING: write_rope(sliding)}
    return old | {"rope_local_base_freq": sliding.theta, "rope_parameters": by_type}


def _write_windows(architecture: Architecture) -> dict[str, Any]:
    if architecture.traits.windows == "all":
        return {"sliding_window": architecture.window}
    if architecture.window is None:
        return {}
    return {
        "sliding_window": architecture.window,
        "use_sliding_window": True,
        "layer_types": [_SLIDING if window else _FULL for window in architecture.windows],
    }
