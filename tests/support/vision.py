"""Tiny random models that read images, with a tokenizer, chat template and processor files as on the hub.

Their templates are short ones in each family's format. Those of Qwen3-VL and Qwen3.5 have tools, and images
in tools' results. That of idefics3 takes only content parts, and only its processor's files have it.
"""

import io
import json
import random

import PIL.Image
import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from areal_bus.images import Image

_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ"), ("a", "b"), ("e", "r"), ("Ġ", "a"), ("Ġ", "i")]  # Ċ is \n
VOCAB_SIZE = 320


def picture(seed=0, size=(56, 56), format="PNG"):
    """The bytes of a file with 4 x 4 blocks of random colours."""
    blocks = PIL.Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    blocks.resize(size, PIL.Image.Resampling.NEAREST).save(file := io.BytesIO(), format)
    return file.getvalue()


def image(seed=0, size=(56, 56)):
    return Image.of(picture(seed, size))


def _content(image, text="part.text"):
    return (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )


_QWEN_CONTENT = _content("<|vision_start|><|image_pad|><|vision_end|>")
_QWEN_END = (
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN2 = "{% for message in messages %}<|im_start|>{{ message.role }}\n" + _QWEN_CONTENT + _QWEN_END
_QWEN3 = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}{% if message.role == 'tool' %}<|im_start|>user\n<tool_response>\n"
    + _QWEN_CONTENT
    + "{{ '\\n</tool_response>' }}{% else %}<|im_start|>{{ message.role }}\n"
    + _QWEN_CONTENT
    + "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}{% endif %}" + _QWEN_END
)
_IDEFICS3 = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MISTRAL3 = (
    "<s>{% for message in messages %}{% if message.role == 'user' %}[INST]"
    + _content("[IMG]")
    + "[/INST]{% elif message.role == 'system' %}[SYSTEM_PROMPT]"
    "{{ message.content if message.content is string else message.content[0].text }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'tool' %}[TOOL_RESULTS]{{ message.content | string }}[/TOOL_RESULTS]"
    "{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
)


def _gemma_template(start, end, image):
    return (
        f"<bos>{{% for message in messages %}}{start}"
        "{{ 'model' if message.role == 'assistant' else message.role }}\n"
        + _content(image, "part.text | trim")
        + f"{end}\n{{% endfor %}}{{% if add_generation_prompt %}}{start}model\n{{% endif %}}"
    )


_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
_HEADS = _TEXT | {"head_dim": 32}
_WINDOWS = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _qwen(template, processor, text, patch, rope, **tower):
    tower |= {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    named = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    return {
        "tokens": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        "others": ["<|im_start|>"],
        "ids": {
            f"{key}_token_id": f"<|{name}|>" for key, name in (named | {"vision_end": "vision_end"}).items()
        },
        "template": template,
        "text": text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **rope}},
        "config": {"vision_config": tower | {"patch_size": patch, "initializer_range": 0.1}},
        "images": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": processor,
            "size": {"shortest_edge": (2 * patch) ** 2, "longest_edge": 16 * (2 * patch) ** 2},
            "patch_size": patch,
            "temporal_patch_size": 2,
            "merge_size": 2,
        },
    }


_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "idefics3": {
        "tokens": {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
        "others": [
            "<fake_token_around_image>",
            "<global-img>",
            *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        ],
        "ids": {"image_token_id": "<image>", "pad_token_id": "<|im_end|>"},
        "template": _IDEFICS3,
        "text": _HEADS | {"model_type": "llama"},
        "config": {"vision_config": _TOWER | {"image_size": 32, "patch_size": 8}, "scale_factor": 2},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
            **_HALVES,
        },
        "processor": {"image_seq_len": 4},
    },
    "qwen2_5_vl": _qwen(
        _QWEN2, "Qwen2_5_VLProcessor", _TEXT, 14, {"mrope_section": [4, 6, 6]}, fullatt_block_indexes=[1]
    ),
    "qwen3_vl": _qwen(
        _QWEN3,
        "Qwen3VLProcessor",
        _HEADS,
        16,
        {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
        deepstack_visual_indexes=[0],
        num_position_embeddings=64,
    ),
    "qwen3_5": _qwen(
        _QWEN3,
        "Qwen3VLProcessor",
        _HEADS | _LINEAR,
        16,
        {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5},
        num_position_embeddings=64,
    ),
    "gemma3": {
        "tokens": {"bos_token": "<bos>", "eos_token": "<end_of_turn>", "pad_token": "<pad>"},
        "named": {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        "adds_bos": True,
        "others": ["<start_of_turn>"],
        "ids": {
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "image_token_index": "<image_soft_token>",
        },
        "template": _gemma_template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
        "text": _HEADS | _WINDOWS | {"query_pre_attn_scalar": 32},
        "config": {
            "mm_tokens_per_image": 4,
            "vision_config": _TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        },
        "images": {
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": 56, "width": 56},
            **_HALVES,
        },
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "tokens": {"bos_token": "<bos>", "eos_token": "<turn|>", "pad_token": "<pad>"},
        "named": {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "audio_token": "<|audio|>",
        },
        "others": ["<|turn>"],
        "ids": {
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
            "video_token_id": "<|video|>",
            "audio_token_id": "<|audio|>",
        },
        "template": _gemma_template("<|turn>", "<turn|>", "<|image|>"),
        "text": _HEADS
        | _WINDOWS
        | {
            "global_head_dim": 64,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "hidden_size_per_layer_input": 8,
            "use_bidirectional_attention": "vision",
        },
        "config": {
            "vision_config": _TOWER
            | {
                "num_key_value_heads": 2,
                "head_dim": 32,
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "position_embedding_size": 256,
            }
        },
        "images": {
            "image_processor_type": "Gemma4ImageProcessor",
            "processor_class": "Gemma4Processor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,  # the fewest that it takes
        },
        "processor": {"image_seq_length": 70},
    },
    "mistral3": {
        "tokens": {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
        "adds_bos": True,
        "others": [
            *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
            *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[IMG_BREAK]", "[IMG_END]"),
        ],
        "ids": {"image_token_index": "[IMG]"},
        "template": _MISTRAL3,
        "text": _HEADS | {"model_type": "mistral", "sliding_window": None},
        "config": {
            "spatial_merge_size": 2,
            "vision_config": _TOWER
            | {"model_type": "pixtral", "head_dim": 32, "image_size": 112, "patch_size": 14},
        },
        "images": {
            "image_processor_type": "PixtralImageProcessor",
            "processor_class": "PixtralProcessor",
            "size": {"longest_edge": 112},
            "patch_size": 14,
        },
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
    },
}


_ZOO_NAMES = {"smolvlm": "idefics3", "gemma3_vlm": "gemma3", "gemma4_vlm": "gemma4"}


def _tokenizer(family):
    pieces = [*_BYTES, *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    named = family.get("named", {})
    core.add_special_tokens(
        [*family["tokens"].values(), *family["others"], *family["ids"].values(), *named.values()]
    )
    if family.get("adds_bos"):
        bos = family["tokens"]["bos_token"]
        core.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))]
        )
    return T.PreTrainedTokenizerFast(tokenizer_object=core, **family["tokens"], extra_special_tokens=named)


def processor_files(name, folder):
    """All of a checkpoint but its weights. Returns its config."""
    family = FAMILIES[name := _ZOO_NAMES.get(name, name)]
    tokenizer = _tokenizer(family)
    if name != "idefics3":
        tokenizer.chat_template = family["template"]
    tokenizer.save_pretrained(folder)
    files = {"preprocessor_config.json": family["images"]}
    if "processor" in family:
        kind = {"processor_class": family["images"]["processor_class"]}
        files["processor_config.json"] = family["processor"] | kind
    if name == "idefics3":
        files["chat_template.json"] = {"chat_template": family["template"]}
    for file, settings in files.items():
        (folder / file).write_text(json.dumps(settings))
    ends = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["ids"].items()}
    settings = json.loads(json.dumps({"text_config": family["text"] | ends, **family["config"], **ids}))
    config = T.AutoConfig.for_model(name, **settings)
    config.save_pretrained(folder)
    return config


def checkpoint(name, folder, seed=0, dtype=torch.bfloat16):
    config = processor_files(name, folder)
    torch.manual_seed(seed)
    model = T.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for tensor, weight in model.named_parameters():
            if tensor.endswith("bias") or not weight.any():
                weight.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    return folder
