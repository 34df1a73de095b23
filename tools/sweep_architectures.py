"""Fit, save, load and run every text and image classifier of transformers, tiny and random, against the original.

    python tools/sweep_architectures.py             # Those not yet in results/architectures.json
    python tools/sweep_architectures.py Bart ViT    # Again, those whose class names begin so

Each is "fitted", "refused" with a message, or "not built". "differs" and "crashed" are faults of haltwise.
The list in docs/models.md is then written again.
"""

import gc
import json
import random
import re
import string
import sys
import tempfile
import textwrap
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto import modeling_auto

import haltwise as hw
from haltwise.inference.errors import first_line

RESULTS = Path(__file__).parents[1] / "results" / "architectures.json"
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = list(string.ascii_letters)  # Single letters, which a model's own class of tokenizer reads too.
SIDE = 32
MAX_WEIGHTS = 30_000_000

#: Each value, and the settings that get it in any configuration that has them as a number.
TINY = {
    0: "bos_token_id",
    1: "pad_token_id pad_index num_kv_shared_layers first_k_dense_replace n_group topk_group",
    2: "num_hidden_layers num_layers encoder_layers decoder_layers num_decoder_layers num_attention_heads num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads eos_token_id eos_index num_experts_per_tok "
    "linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts rotary_dim",
    8: "patch_size qk_rope_head_dim qk_nope_head_dim",
    16: "head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank "
    "linear_key_head_dim linear_value_head_dim",
    32: "hidden_size d_model embedding_size embed_dim intermediate_size d_ff d_inner dff hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size word_embed_proj_dim "
    "pooler_hidden_size input_embedding_size output_embedding_size image_size out_hidden_size",
    64: "vocab_size entity_vocab_size",
}
ROTARY = {"head_dim": 8, "num_experts_per_tok": 2}
STAGES = {
    "num_stages": 4,
    "hidden_sizes": [8, 16, 24, 32],
    "depths": [1] * 4,
    "patch_size": 4,
    "num_attention_heads": [1] * 4,
}
WIDE_HEADS = {"head_dim": 16}
NARROW = {"depth_multiplier": 0.25}
WINDOWS = {"patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "num_layers": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
#: What else an architecture needs to be tiny, by its model type.
OWN_SETTINGS = {
    **dict.fromkeys(["axk1", "deepseek_v2", "deepseek_v3"], ROTARY),
    **dict.fromkeys(["convnext", "convnextv2", "poolformer", "pvt", "pvt_v2", "resnet"], STAGES),
    **dict.fromkeys(["donut-swin", "swin", "swinv2"], WINDOWS),
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], WIDE_HEADS),
    **dict.fromkeys(["mobilenet_v1", "mobilenet_v2"], NARROW),
    **dict.fromkeys(["qwen3_5_text", "qwen3_next", "qwen4_text"], HYBRID),
    "bit": STAGES | {"num_groups": 2, "hidden_sizes": [32, 32, 64, 64]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "cvt": {"embed_dim": [8, 16, 32], "num_heads": [1, 1, 1], "depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128, "initializer_range": 0.5},
    "esm": {"vocab_size": 64, "pad_token_id": 1},
    "focalnet": {"patch_size": 2, "embed_dim": 8, "depths": [1, 1, 1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hiera": {"image_size": [64, 64], "embed_dim": 8, "depths": [1, 1, 1, 1], "num_layers": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4},
    "levit": {"patch_size": 16, "image_size": 64, "hidden_sizes": [32, 48, 64], "depths": [1, 1, 1]},
    "lilt": {"hidden_size": 48},
    "mobilevit": {"patch_size": 2, "hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "image_size": 64},
    "mobilevitv2": {"patch_size": 2, "width_multiplier": 0.25, "image_size": 64, "n_attn_blocks": [1, 1, 1]},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {
        "d_latents": 32,
        "num_latents": 8,
        "num_self_attends_per_block": 2,
        "num_cross_attention_heads": 1,
    },
    "pp_lcnet": {"scale": 0.25, "initializer_range": 0.3},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"]},
    "regnet": STAGES | {"groups_width": 8},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "swiftformer": {"depths": [1, 1, 1, 1], "embed_dims": [8, 16, 24, 32]},
    "t5": {"decoder_start_token_id": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "use_mamba_kernels": False},
}


def architectures():
    """The model type of each classifier, by its class name."""
    found = {}
    for mapping in ("IMAGE", "SEQUENCE"):
        for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_CLASSIFICATION_MAPPING_NAMES").items():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, model_type)
    return found


def tiny_settings(config):
    settings = {}
    for value, names in TINY.items():
        for name in names.split():
            stored = config.attribute_map.get(name, name)
            if type(vars(config).get(stored)) is int:
                settings[stored] = value
    if hasattr(config, "initializer_range"):
        settings["initializer_range"] = 0.1  # Large enough for the input to show in the logits.
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": part.model_type, **tiny_settings(part)}
    return settings | OWN_SETTINGS.get(config.model_type, {})


def tiny_tokenizer():
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)


def tiny_processor(model_type):
    if model_type == "siglip2":
        return transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    if model_type == "imagegpt":
        clusters = np.random.default_rng(0).uniform(-1, 1, (63, 3)).tolist()
        return transformers.ImageGPTImageProcessor(clusters=clusters, size={"height": 4, "width": 4})
    side = int(np.max(OWN_SETTINGS.get(model_type, {}).get("image_size", SIDE)))
    return transformers.ViTImageProcessor(size={"height": side, "width": side})


def build(name, model_type, folder):
    """Save a tiny model and its preprocessor in `folder`, and return inputs for it."""
    kind = getattr(transformers, name)
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default)(**tiny_settings(default), num_labels=3)
    with torch.device("meta"):
        if (weights := kind(config).num_parameters()) > MAX_WEIGHTS:
            raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    if "Image" in name:
        tiny_processor(model_type).save_pretrained(folder)
        pixels = np.random.default_rng(0).integers(0, 256, (60, 3, 4, 3), dtype=np.uint8)
        return [Image.fromarray(each).resize((40, 36)) for each in pixels]
    tiny_tokenizer().save_pretrained(folder)
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(3, 9))) for _ in range(60)]


@torch.no_grad()
def original_logits(name, folder, inputs):
    """As the model's owner would get them: one input at a time."""
    model = getattr(transformers, name).from_pretrained(folder)
    prepare = (transformers.AutoImageProcessor if "Image" in name else transformers.AutoTokenizer).from_pretrained(
        folder
    )
    logits = []
    for item in inputs:
        batch = prepare(item, return_tensors="pt")
        if "Perceiver" in name:  # It calls its input by another name.
            batch["inputs"] = batch.pop("pixel_values" if "Image" in name else "input_ids")
        logits.append(model(**batch)[0])
    if not 0 < torch.cat(logits).norm() < torch.inf:
        raise ValueError("its random weights give NaN or nothing but zeros")
    return torch.cat(logits)


def sweep(name, folder):
    """What happens to the architecture `name`."""
    try:
        inputs = build(name, architectures()[name], folder / "model")
        expected = original_logits(name, folder / "model", inputs[:12])
    except Exception as error:
        return {"result": "not built", "reason": first_line(error)}
    try:
        hw.fit(folder / "model", inputs, tolerance=0.3, runtime="torch").save(folder / "fitted")
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = hw.load(folder / "fitted").predict(inputs[:12], full=True).output
    except hw.HaltwiseError as error:
        return {"result": "refused", "reason": str(error).replace(str(folder), "")}
    except Exception:
        return {"result": "crashed", "reason": traceback.format_exc()}
    difference = float((torch.as_tensor(found) - expected).norm() / expected.norm())
    settings = json.loads((folder / "fitted" / "haltwise.json").read_text())
    return {
        "result": "fitted" if difference < 1e-4 else "differs",
        "difference": float(f"{difference:.1e}"),
        "padding": settings["preprocessing"].get("padding"),
        "runs": "hooks" if any("through hooks" in str(warning.message) for warning in caught) else "stages",
    }


def group_of(name, outcome):
    if outcome["result"] != "fitted":
        return outcome["result"].capitalize()
    if outcome["runs"] == "hooks":
        return "Fitted, but run through hooks"
    if outcome["padding"] == "none":
        return "Fitted, in batches of texts of one length"
    return "Fitted, for images" if "Image" in name else "Fitted, for texts"


def with_list(page):
    """The manual's page with the list of the recorded results."""
    groups = {}
    record = json.loads(RESULTS.read_text())
    outcomes = {name: {"result": "not yet run"} for name in record["to run"]} | record["architectures"]
    for name, outcome in outcomes.items():
        short = name.replace("ForSequenceClassification", "").replace("ForImageClassification", "")
        groups.setdefault(group_of(name, outcome), []).append(short)
    lines = []
    for group, names in sorted(groups.items()):
        lines.append(textwrap.fill(f"- **{group} ({len(names)}):** {', '.join(names)}.", 130, subsequent_indent="  "))
    return re.sub(r"(?<=<!-- list -->\n).*?(?=<!-- end -->)", "\n".join(lines) + "\n", page, flags=re.DOTALL)


def main(again):
    gc.set_threshold(200_000)  # Exporting makes so many objects that collecting them takes a fifth of the time.
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = {}
    with suppress(FileNotFoundError):
        results = json.loads(RESULTS.read_text())["architectures"]
    for name in architectures():
        if name.startswith(again) if again else name not in results:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = sweep(name, Path(folder))
            gc.collect()
            print(name, results[name], flush=True)
            record = {"transformers": transformers.__version__, "architectures": dict(sorted(results.items()))}
            record["to run"] = sorted(architectures().keys() - results.keys())
            RESULTS.write_text(json.dumps(record, indent=1) + "\n")
    PAGE.write_text(with_list(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main(tuple(sys.argv[1:]))
