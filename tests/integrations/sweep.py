"""Every language model of transformers that builds tiny, with `accelerate_model` against without.

`python -m tests.integrations.sweep [CLASS ...]` prints each class's outcome, and their counts.
"""

import copy
import inspect
import sys
import warnings
from collections import Counter
from contextlib import suppress

import numpy
import torch
import transformers
from transformers.models.auto import modeling_auto

from fused_head import accelerate_model

from ..lazy_cases import formations
from .models import batch, gradient_error, gradients

TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
NAMES = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}).values() for task in TASKS]
CLASSES = sorted({name for names in NAMES for name in names if isinstance(name, str)})
VOCABULARY, MOST_PARAMETERS = 131, 30_000_000
SIZES = {
    32: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim d_embed lru_width "
    "out_hidden_size projection_dim encoder_hidden_size output_dim true_hidden_size intra_bottleneck_size "
    "attention_hidden_size mamba_d_ssm input_embedding_size output_embedding_size cross_attention_hidden_size",
    24: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_hidden_size dff d_inner "
    "expert_ffn_hidden_size dense_intermediate_size mlp_dim feed_forward_size",
    8: "head_dim d_kv d_head kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim "
    "linear_key_head_dim linear_value_head_dim state_size mamba_d_state ssm_state_size mamba_chunk_size chunk_size "
    "kv_channels global_head_dim hidden_size_per_layer_input",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads n_kv_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "linear_num_key_heads linear_num_value_heads num_encoder_attention_heads num_decoder_attention_heads "
    "attention_heads encoder_num_attention_heads decoder_num_attention_heads num_kv_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_encoder_layers num_experts_per_tok moe_topk moe_k encoder_num_hidden_layers decoder_num_hidden_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "unpadded_vocab_size",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
MISSING = {name: SIZE_OF[name] for name in ("head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size")}
MISSING |= dict(pad_token_id=1, image_token_index=100, n_routed_experts=4, n_shared_experts=1, sliding_window=4)
OTHERS = dict(use_cache=False, mamba_d_head=16, qk_head_dim=16, default_language="en_XX")


def shrink(config, fills_gaps):
    """With `fills_gaps`, settings that have no default get one too."""
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    layers = vars(config).get("num_hidden_layers")
    for name, value in list(vars(config).items()):
        new = value
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value, fills_gaps)
        elif name in SIZE_OF and type(value) is int:
            new = min(SIZE_OF[name], value) if SIZE_OF[name] < 8 else SIZE_OF[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            new = 1 if "pad" in name else 100 + len(name)
        elif isinstance(value, list) and len(value) == layers:
            new = [value[0], value[-1]]
        elif value is None and name in MISSING and fills_gaps:
            new = MISSING[name]
        elif name in OTHERS:
            new = OTHERS[name]
        elif name == "rope_parameters" and value and fills_gaps:
            new = value | dict(mrope_section=[2, 1, 1]) if "rope_theta" in value else value
        elif name == "image_size" and type(vars(config).get("patch_size")) is int:
            new = 2 * config.patch_size
        if new is not value:
            with suppress(Exception):
                setattr(config, name, new)
    return config


def inputs_for(model):
    """Labels on the padding too, which some families' losses leave out."""
    inputs, config = batch(), model.config
    inputs["labels"], parameters = inputs["input_ids"].clone(), inspect.signature(model.forward).parameters
    main = model.main_input_name
    if main == "input_features":
        shape = getattr(config, "num_mel_bins", None), 2 * getattr(config, "max_source_positions", 0)
        features = (
            torch.randn(3, *shape) if shape[0] else torch.randn(3, 40, getattr(config, "input_feat_per_channel", 128))
        )
        return dict(input_features=features, labels=inputs["labels"])
    if main == "input_values":
        return dict(input_values=torch.randn(3, 4000), labels=inputs["labels"])
    if config.model_type == "gemma3":
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    if "qformer_input_ids" in parameters:
        inputs["qformer_input_ids"] = inputs["input_ids"]
    if "pixel_values" in parameters and (parameters["pixel_values"].default is not None or config.model_type == "git"):
        inputs["pixel_values"] = torch.randn(3, 3, *[config.vision_config.image_size] * 2)
    return inputs


def step(model, inputs):
    torch.manual_seed(0)
    numpy.random.seed(0)
    loss = model(**inputs).loss
    return loss.detach(), gradients(model, loss)


def build(name):
    """The stock model, its batch, and its loss and gradients. None if no tiny one runs."""
    for fills_gaps in (False, True):
        with suppress(Exception):
            kind = getattr(transformers, name)
            config = shrink(kind.config_class(), fills_gaps)
            with torch.device("meta"):
                if sum(weight.numel() for weight in kind(copy.deepcopy(config)).parameters()) > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config).float().train()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(0.1 * torch.randn_like(weight))
            inputs = inputs_for(model)
            loss, found = step(copy.deepcopy(model), inputs)
            if loss.isfinite() and all(gradient.isfinite().all() for gradient in found.values()):
                return model, inputs, loss, found
    return None


def outcome(name):
    """One of "fused", "right on full logits", "refused", "different" and "not built", and any reason."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if (built := build(name)) is None:
            return "not built", ""
        model, inputs, stock_loss, stock_gradients = built
        try:
            accelerate_model(model, engine_options={"chunk_size": 8})
        except TypeError as error:
            return "refused", str(error)
        with formations() as formed:
            loss, found = step(model, inputs)
    error = max(float(abs(loss / stock_loss - 1)), gradient_error(found, stock_gradients))
    if not error < 1e-4:
        return "different", f"{error:.1e}"
    formed += [str(warning.message) for warning in warned if "fused_head" in str(warning.message)]
    return ("right on full logits", formed[0]) if formed else ("fused", "")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for name in sys.argv[1:] or CLASSES:
        kind, reason = outcome(name)
        counts[kind] += 1
        print(f"{name}: {kind} {reason}", flush=True)
    print(dict(counts))
