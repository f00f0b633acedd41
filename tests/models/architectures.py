"""Architectures from `transformers` at tiny sizes, with random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

Inputs = Callable[[int, int], dict[str, Any]]
"""Keyword arguments for a batch size and a length."""


def _tokens(batch: int, length: int) -> dict[str, Any]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def _translation(batch: int, length: int) -> dict[str, Any]:
    return _tokens(batch, length) | {"decoder_input_ids": torch.randint(3, 99, (batch, 5))}


def _image(batch: int, length: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def _waveform(batch: int, length: int) -> dict[str, Any]:
    return {"input_values": torch.randn(batch, 40 * length)}


def _spectrogram(batch: int, length: int) -> dict[str, Any]:
    ids = torch.randint(3, 99, (batch, length))
    return {"input_features": torch.randn(batch, 10, 24), "decoder_input_ids": ids}


class Architecture(NamedTuple):
    model_class: str
    inputs: Inputs
    settings: dict[str, Any]

    def build(self, **changes: Any) -> torch.nn.Module:
        model_class = getattr(transformers, self.model_class)
        model = model_class(model_class.config_class(**self.settings | changes)).eval()
        for parameter in model.parameters():  # Fresh biases and scales would hide mistakes.
            parameter.data += 0.05 * torch.randn_like(parameter)
        return model


_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
}
_VOCABULARY = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _LAYERS | _VOCABULARY
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_PATCHES = _LAYERS | {"image_size": 32, "patch_size": 8}
_STAGES = {"hidden_sizes": [16, 24], "depths": [1, 1]}
_TWO_STACKS = _VOCABULARY | {"d_model": 32, "decoder_start_token_id": 1}
_TWO_STACKS |= {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 50}.items()
}
_T5 = _VOCABULARY | {"d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 1, "num_heads": 4}
_SWIN = {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_WAV2VEC = _TEXT | {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
_WAV2VEC |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_WHISPER = _TWO_STACKS | {"num_mel_bins": 10, "max_source_positions": 12}

ARCHITECTURES = {
    "bert": Architecture("BertModel", _tokens, _TEXT),
    "roberta": Architecture("RobertaForMaskedLM", _tokens, _TEXT),
    "mpnet": Architecture("MPNetModel", _tokens, _TEXT),
    "modernbert": Architecture(
        "ModernBertModel", _tokens, _TEXT | {"num_hidden_layers": 2, "local_attention": 4}
    ),
    "gpt2": Architecture("GPT2LMHeadModel", _tokens, _TEXT),
    "llama": Architecture("LlamaForCausalLM", _tokens, _GROUPED),
    "qwen3": Architecture("Qwen3ForCausalLM", _tokens, _GROUPED),
    "gemma2": Architecture("Gemma2ForCausalLM", _tokens, _GROUPED | {"sliding_window": 4}),
    "t5": Architecture("T5ForConditionalGeneration", _translation, _T5),
    "bart": Architecture("BartForConditionalGeneration", _translation, _TWO_STACKS),
    "resnet": Architecture("ResNetForImageClassification", _image, _STAGES | {"embedding_size": 8}),
    "convnext": Architecture("ConvNextModel", _image, _STAGES | {"num_stages": 2}),
    "mobilenet": Architecture("MobileNetV1Model", _image, {"depth_multiplier": 0.05}),
    "vit": Architecture("ViTForImageClassification", _image, _PATCHES),
    "swin": Architecture("SwinModel", _image, _SWIN),
    "clip": Architecture("CLIPVisionModel", _image, _PATCHES),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", _waveform, _WAV2VEC),
    "whisper": Architecture("WhisperForConditionalGeneration", _spectrogram, _WHISPER),
}
