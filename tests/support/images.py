"""Drawn images, tiny models that read them, and transformers as their reference."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tests.support.tiny_tokenizer import VOCAB_SIZE, save_tiny_tokenizer

# Idefics3's. Their ids follow the tiny tokenizer's own.
_IMAGE_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
IMAGE_TOKEN_ID = VOCAB_SIZE

# Like those of most models that read images, it takes a message's content only as a list of parts.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: "
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)

_TEXT = {
    "vocab_size": VOCAB_SIZE + len(_IMAGE_TOKENS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.2}
_GEMMA_TOKENS = {
    "boi_token": "<fake_token_around_image>",
    "eoi_token": "<global-img>",
    "image_token": "<image>",
}


def drawing(shape="circle", colour="red", size=(320, 240)):
    image = Image.new("RGB", size, "white")
    (x, y), radius = (size[0] / 2, size[1] / 2), min(size) / 3
    box, draw = (x - radius, y - radius, x + radius, y + radius), ImageDraw.Draw(image)
    (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=colour)
    return image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def file_of(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def question(*parts):
    """A conversation of one message, whose parts are texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def save_tiny_vlm(folder, family):
    """A random "idefics3" or "gemma3" with the tiny tokenizer. A tile is 16 tokens."""
    import torch
    import transformers

    folder = Path(folder)
    if gemma := family == "gemma3":
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
        config = transformers.Gemma3Config(
            text_config=_TEXT | layers,
            vision_config=_TOWER | {"image_size": 32},
            mm_tokens_per_image=16,
            image_token_index=IMAGE_TOKEN_ID,
        )
        processor = {"size": {"height": 32, "width": 32}, "image_mean": [0.4, 0.5, 0.6]}
    else:
        config = transformers.Idefics3Config(
            text_config=_TEXT | {"model_type": "llama"},
            vision_config=_TOWER | {"image_size": 32},
            image_token_id=IMAGE_TOKEN_ID,
            pad_token_id=2,
            tie_word_embeddings=False,
        )
        processor = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() == 1 or not parameter.any():  # Ones and zeros would hide faults.
                parameter += 0.2 * torch.randn_like(parameter)
        if gemma:  # Its embedding is scaled up and tied, so it would only repeat its last token.
            model.get_input_embeddings().weight *= 0.4
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    settings = {"chat_template": _TEMPLATE}
    if gemma:
        settings["extra_special_tokens"] = _GEMMA_TOKENS
        settings["chat_template"] = _TEMPLATE.replace("<image>", _GEMMA_TOKENS["boi_token"])
    return save_tiny_tokenizer(folder, _IMAGE_TOKENS, **settings)


class Reference:
    """transformers' model, and its processor in the form that needs only Pillow."""

    def __init__(self, folder, dtype="float32"):
        import transformers

        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        config, tokenizer = self.model.config, transformers.AutoTokenizer.from_pretrained(folder)
        side = config.vision_config.image_size // config.vision_config.patch_size
        if config.model_type == "gemma3":
            images = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
            self.processor = transformers.Gemma3Processor(
                images, tokenizer, image_seq_length=config.mm_tokens_per_image
            )
        else:
            images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
            self.processor = transformers.Idefics3Processor(
                images, tokenizer, image_seq_len=(side // config.scale_factor) ** 2
            )

    def inputs(self, messages, **options):
        parts = (part for message in messages for part in message["content"])
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.processor(
            text=text, images=[images] if images else None, return_tensors="pt", **options
        )

    def answer(self, messages, tokens, least=0, **options):
        """The prompt's ids, the greedy answer's, and the answer's logprobs."""
        inputs = self.inputs(messages, **options)
        result = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            min_new_tokens=least,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        reply = result.sequences[0, len(prompt) :].tolist()
        scores = zip(result.logits, reply, strict=True)
        return prompt, reply, [row[0].log_softmax(-1)[token].item() for row, token in scores]
