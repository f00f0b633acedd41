"""The architectures in the mappings of `transformers`, and a model and arguments for each."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from families import configs

_MAPPINGS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "encoder": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "vision": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
FAMILIES = [f"{task}/{kind}" for task, mapping in _MAPPINGS.items() for kind in mapping]
_MOST_PARAMETERS = 30_000_000


def task_of(family: str) -> str:
    return family.partition("/")[0]


def build(family: str, **changes: Any) -> Any:
    """A tiny model with random weights, the same at every call."""
    task, kind = family.split("/")
    names = _MAPPINGS[task][kind]
    architecture = getattr(transformers, names if isinstance(names, str) else names[0])
    default = architecture.config_class()
    if task == "causal" and hasattr(default, "is_decoder"):
        changes = {"is_decoder": True} | changes
    config = configs.tiny(default, **changes)
    with torch.device("meta"):
        count = architecture._from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError("Its config has sizes that the sweep does not know how to shrink.")
    torch.manual_seed(0)
    model = architecture._from_config(config, dtype=torch.float32).eval()
    _randomize(model)
    if model.can_generate():
        start = model.generation_config.decoder_start_token_id or 1
        model.generation_config = transformers.GenerationConfig(
            pad_token_id=0, decoder_start_token_id=start, use_cache=True
        )
    return model


@torch.no_grad()
def _randomize(model: Any) -> None:
    """With the usual small weights, attention is near uniform and many layers barely count."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.dim() < 2:
                weight.add_(0.1 * torch.randn_like(weight))
            elif weight.numel():
                is_filter = isinstance(module, torch.nn.modules.conv._ConvNd)
                weight.normal_(std=(weight[0].numel() if is_filter else weight.shape[-1]) ** -0.5)


def tokens(batch: int, length: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(6, configs.VOCABULARY, (batch, length), generator=generator)


def arguments(family: str, model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    """The model's main input. Each text of a batch has more padding than the one before."""
    generator = torch.Generator().manual_seed(batch)
    if model.main_input_name == "pixel_values" or task_of(family) == "vision":
        name = "inputs" if "inputs" in model.main_input_name else "pixel_values"
        return {name: torch.randn(batch, 3, configs.IMAGE, configs.IMAGE, generator=generator)}
    if task_of(family) == "speech" and model.main_input_name != "input_ids":
        return _sound(model, batch, generator)
    mask = (torch.arange(length) >= 3 * torch.arange(batch)[:, None]).long()
    if task_of(family) == "encoder" or model.config.is_encoder_decoder:
        mask = mask.flip(1)
    return {"input_ids": tokens(batch, length) * mask, "attention_mask": mask}


def _sound(model: Any, batch: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    if model.main_input_name != "input_features":
        return {model.main_input_name: torch.randn(batch, 4000, generator=generator)}
    config = getattr(model.config, "encoder_config", model.config)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    bins = next(getattr(config, name) for name in names if hasattr(config, name))
    features = torch.randn(batch, configs.FRAMES, bins, generator=generator)
    is_time_last = config.model_type == "whisper"
    return {"input_features": features.mT.contiguous() if is_time_last else features}


def forward_arguments(family: str, model: Any, batch: int, length: int) -> dict[str, Any]:
    given: dict[str, Any] = arguments(family, model, batch, length)
    parameters = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        given["decoder_input_ids"] = tokens(batch, length - 2)
    if "use_cache" in parameters:
        given["use_cache"] = False
    return given
