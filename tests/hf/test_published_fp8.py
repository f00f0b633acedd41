"""FP8 checkpoints load as `transformers` reads them, or are refused: no scale is ever ignored."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers
from oracle import assert_close
from safetensors.torch import load_file, save_file
from tasks import sentence_models
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import stridewise as sw
from hf.test_checkpoints import DOWN, edit_config, fp8, same_weights
from hf.test_experts import SIZES, mixture, routed_kernels
from stridewise import hf
from stridewise.cli import demo
from stridewise.hf.exporters.sentence_model import read_sentence_model
from stridewise.hf.exporters.source import Source

MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
EXPERTS = "model.layers.0.mlp.experts."
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 2}


def exponents(shape):
    return torch.randint(115, 122, shape, dtype=torch.uint8)


def floats(shape):
    return (1 + 7 * torch.rand(shape)) / 999


def e8m0(shape):
    return exponents(shape).view(torch.float8_e8m0fnu)


def dequantized(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def rewrite(folder, tensors):
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def publish(folder, model, block, suffix=".weight_scale_inv", draw=floats, **how):
    """Write `model` with random codes for its projections. Returns the file's tensors."""
    model.save_pretrained(folder, **how)
    tensors = load_file(folder / "model.safetensors")
    for key, x in [*tensors.items()]:
        if x.dim() > 1 and re.search(r"(_proj|\.w\d|query)(\.weight)?$", key) and "visi" not in key:
            *stack, rows, columns = x.shape
            scales = draw((*stack, -(-rows // block[0]), -(-columns // block[1])))
            name = key + "_scale_inv" if stack else key.removesuffix(".weight") + suffix
            tensors |= {key: (20 * torch.randn_like(x)).to(torch.float8_e4m3fn), name: scales}
    rewrite(folder, tensors)
    return tensors


def widened(folder, kind, tensors):
    """The model, by `transformers`' own dequantizer. Its loader applies that to no 3-D tensor."""
    plain = {key: x for key, x in tensors.items() if not key.endswith("_scale_inv")}
    for key in plain.keys() & {x.removesuffix("_scale_inv") for x in tensors.keys() - plain}:
        plain[key] = dequantized(plain[key], tensors[key + "_scale_inv"])
    config = transformers.AutoConfig.from_pretrained(folder)
    return kind.from_pretrained(None, config=config, state_dict=plain, dtype=torch.float32)


def by_transformers(folder, kind):
    how = transformers.FineGrainedFP8Config(dequantize=True)
    return kind.from_pretrained(folder, dtype=torch.float32, quantization_config=how)


@pytest.mark.parametrize(
    ("name", "config", "suffix", "draw"),
    [
        ("mixtral", MXFP8, ".weight_scale_inv", exponents),
        ("qwen3_moe", fp8([16, 32]) | {"scale_fmt": "ue8m0"}, ".scale", e8m0),
        ("llama", fp8([16, 16]), ".qscale_weight", floats),
    ],
)
def test_a_layout_gives_what_transformers_load(name, config, suffix, draw, tmp_path):
    model = mixture(name)
    publish(tmp_path, model, config["weight_block_size"], suffix, draw)
    edit_config(tmp_path, quantization_config=config)
    loaded = hf.load(tmp_path)
    same_weights(loaded, by_transformers(tmp_path, type(model)))
    assert not [name for name, _ in loaded.named_parameters() if "proj" in name]


def test_a_declaration_inside_text_config(tmp_path):
    vision = VISION | {"num_hidden_layers": 1, "image_size": 4, "model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(
        text_config=SIZES | {"model_type": "llama"}, vision_config=vision
    )
    model = transformers.LlavaForConditionalGeneration(config)
    publish(tmp_path, model, (16, 32))
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]

    edit_config(tmp_path, text_config=text | {"quantization_config": fp8([16, 32])})
    loaded = hf.load(tmp_path)
    same_weights(loaded, by_transformers(tmp_path, type(model)))
    assert "quantization_config" not in loaded.config.to_json_string()

    edit_config(tmp_path, text_config=text | {"quantization_config": {"quant_method": "modelopt"}})
    with pytest.raises(sw.UnsupportedError, match="'modelopt'"):
        hf.load(tmp_path)


@torch.no_grad()
def test_stacked_experts_run_on_their_codes(tmp_path):
    model, ids = mixture("mixtral"), torch.randint(3, 99, (1, 7))
    tensors = publish(tmp_path, model, (1, 32), draw=exponents, save_original_format=False)
    expected = widened(tmp_path, type(model), tensors)
    rewrite(tmp_path, tensors | {EXPERTS + "down_proj_activation_scale": torch.ones(4)})
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp8"})

    loaded = hf.load(tmp_path, strict=True)
    same_weights(loaded, expected)
    assert_close(loaded(ids).logits, expected(ids).logits)
    assert ["prepacked" in x for x in routed_kernels(loaded)] == [True, True]


@pytest.mark.parametrize(
    ("name", "block", "declared"), [("gpt_oss", (16, 32), [16, 32]), ("mixtral", (96, 96), None)]
)
def test_stacks_with_inputs_first_or_a_scale_for_each_half(name, block, declared, tmp_path):
    model = mixture(name)
    tensors = publish(tmp_path, model, block, save_original_format=False)
    expected = widened(tmp_path, type(model), tensors)
    edit_config(tmp_path, quantization_config=fp8(declared))
    same_weights(hf.load(tmp_path), expected)


def test_stacks_that_transformers_transpose(tmp_path):
    text = SIZES | {"moe_intermediate_size": 48, "num_experts": 4}
    vision = VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    tensors = publish(tmp_path, model, (16, 8), save_original_format=False)
    for key in [key for key in tensors if "experts" in key and "scale" not in key]:
        tensors[key] = tensors[key].mT.contiguous()
        tensors[key + "_scale_inv"] = floats(
            (4, len(tensors[key][0]) // 16, tensors[key].shape[2] // 8)
        )
    rewrite(tmp_path, tensors)
    expected = widened(tmp_path, type(model), tensors)
    edit_config(tmp_path, quantization_config=fp8([16, 8]))

    loaded = hf.load(tmp_path)
    same_weights(loaded, expected)
    assert loaded.model.language_model.layers[0].mlp.experts.down_proj_scales.shape == (4, 64, 3)


def test_a_layer_that_the_model_skips_is_skipped_with_its_scales(tmp_path, monkeypatch):
    """DeepSeek's checkpoints have one more layer, which predicts further tokens."""
    model = mixture("llama")
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", [r"layers\.1\."])
    tensors = publish(tmp_path, model, (1, 999))
    more = {key.replace(".0.", ".1."): x.clone() for key, x in tensors.items()}
    rewrite(tmp_path, more | tensors)
    same_weights(hf.load(tmp_path), widened(tmp_path, type(model), tensors))


def test_other_stacks_are_refused_by_name(tmp_path):
    good = publish(tmp_path, mixture("mixtral"), (1, 999), save_original_format=False)
    scale = EXPERTS + "gate_up_proj_scale_inv"
    for config, changes, message in (
        (fp8(None) | {"expert_dtype": "fp4"}, {}, "expert_dtype of 'fp4'"),
        ({"quant_method": "fbgemm_fp8"}, {}, "scales a stack of matrices"),
        (fp8([128, 128]), {scale: floats((4, 2, 1))}, f"'{scale}' has shape [4, 2, 1]"),
        (fp8([128, 32]), {scale: floats((4, 2, 2))}, f"'{scale}' does not tell whether"),
        (fp8(None), {scale: floats((3, 192, 1))}, f"'{scale}' has shape [3, 192, 1]"),
        (MXFP8, {scale: torch.full((4, 192, 2), 255).byte()}, f"'{scale}' must be finite"),
        (fp8(None), {scale: None}, "gate_up_proj' is in FP8, but has no scale"),
        (fp8(None), {EXPERTS + "w13_scale_2": torch.ones(4)}, "w13_scale_2' is in no known"),
    ):
        rewrite(tmp_path, {key: x for key, x in (good | changes).items() if x is not None})
        edit_config(tmp_path, quantization_config=config)
        with pytest.raises(sw.Error, match=re.escape(message)):
            hf.load(tmp_path)


def test_no_tensor_of_a_quantized_layer_is_ignored(tmp_path):
    good = publish(tmp_path, mixture("mixtral"), (1, 999))
    for layer in ("self_attn.q_proj", "block_sparse_moe.experts.1.w2"):
        for extra in ("scale", "weight_scale_2", "smoothing", "quantizer.pre_quant_scale"):
            rewrite(tmp_path, good | {f"model.layers.0.{layer}.{extra}": torch.ones(1)})
            with pytest.raises(sw.UnsupportedError, match=f"{extra}' is in no known layout"):
                hf.load(tmp_path)


def test_scales_with_no_declaration_and_no_codes_in_sight(tmp_path):
    model = mixture("llama")
    model.save_pretrained(tmp_path)
    harmless = {"logit_scale", "model.norm.scale", DOWN.replace("weight", "input_scale")}
    rewrite(tmp_path, model.state_dict() | {x: torch.ones(1) for x in harmless})
    same_weights(hf.load(tmp_path), model)

    rewrite(tmp_path, model.state_dict() | {DOWN + "_scale": torch.ones(1)})
    with pytest.raises(sw.UnsupportedError, match=f"'{DOWN}_scale' is in no known layout"):
        hf.load(tmp_path)

    torch.save(publish(tmp_path, model, (1, 999), ".scale"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(sw.UnsupportedError, match=r"down_proj\.weight' is quantized"):
        hf.load(tmp_path)


def as_bin(folder, tensors):
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink(missing_ok=True)


def test_codes_are_not_taken_for_weights_whatever_their_scales_are_called(tmp_path):
    good = publish(tmp_path, mixture("llama"), (1, 999), ".absmax")
    for dtype in (torch.uint8, torch.int8, torch.float8_e4m3fn):
        tensors = {key: x.view(dtype) if x.itemsize == 1 else x for key, x in good.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(sw.Error, match=f"'{DOWN}' is in"):
            hf.load(tmp_path)
        as_bin(tmp_path, tensors)
        with pytest.raises(sw.UnsupportedError, match=f"'{DOWN}' is quantized"):
            hf.load(tmp_path)


def test_the_file_that_the_config_names_is_the_one_that_is_read(tmp_path):
    model = mixture("llama")
    expected = widened(tmp_path, type(model), publish(tmp_path, model, (1, 999)))
    (tmp_path / "model.safetensors").rename(tmp_path / "fp8.safetensors")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    edit_config(tmp_path, transformers_weights="fp8.safetensors")
    same_weights(hf.load(tmp_path), expected)


def test_an_adapter_hides_neither_the_codes_nor_the_scales_of_its_base(tmp_path):
    """`transformers` then reports only what it did not use of the adapter."""
    model, base = sentence_models.network(transformers.BertModel), tmp_path / "base"
    tensors = publish(base, model, (1, 999))
    model.name_or_path = str(base)
    lora = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), lora).eval()
    for folder in (base, tmp_path / "apart"):
        adapted.save_pretrained(folder, save_embedding_layers=False)
        sentence_models.tokenizer(frames=True).save_pretrained(folder)

    as_floats = {key: x.float() for key, x in tensors.items()}
    for content, message in ((tensors, "weight' is quantized"), (as_floats, "inv' is in no known")):
        as_bin(base, content)
        with pytest.raises(sw.UnsupportedError, match=message):
            hf.load(base)
        with pytest.raises(sw.UnsupportedError, match=message):
            read_sentence_model(Source(tmp_path / "apart"))
    with pytest.raises(sw.UnsupportedError, match="is a PEFT adapter, and not a whole model"):
        hf.load(tmp_path / "apart")

    as_bin(base, model.state_dict())
    ids, found = torch.tensor([[3, 1, 4]]), read_sentence_model(Source(tmp_path / "apart"))
    assert_close(found[0].model(ids)[0].detach(), adapted(ids)[0].detach())


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_list_of_scales_is_for_rows_only_if_those_are_the_outputs(name, tmp_path):
    model = mixture(name)
    tensors = publish(tmp_path, model, (999, 999), save_original_format=False)
    tensors[scale := EXPERTS + "gate_up_proj_scale_inv"] = floats((4, 2, 1))
    expected = widened(tmp_path, type(model), tensors)
    rewrite(tmp_path, tensors | {scale: tensors[scale][..., 0]})
    edit_config(tmp_path, quantization_config=fp8(None))
    if name == "mixtral":
        same_weights(hf.load(tmp_path), expected)
    else:
        with pytest.raises(sw.UnsupportedError, match="gate_up_proj' may be its inputs"):
            hf.load(tmp_path)


def test_codes_that_transformers_hold_are_not_rounded_again(tmp_path, monkeypatch):
    """On a GPU it keeps them, in layers that skip their scales if the weight is wider."""
    model = mixture("llama")
    publish(tmp_path, model, (16, 16))
    edit_config(tmp_path, quantization_config=fp8([16, 16]))
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    held = type(model).from_pretrained(tmp_path)
    with pytest.raises(sw.UnsupportedError, match=r"left this Llama.* quantized.*hf\.load"):
        hf.accelerate(held, weights="int8")
    assert held.get_parameter(DOWN).dtype is torch.float8_e4m3fn


def test_a_model_that_unpacks_itself_is_refused_before_and_after_it_has(tmp_path):
    model, weights = mixture("llama"), {"type": "float", "strategy": "channel"}
    publish(tmp_path, model, (1, 999), ".weight_scale")
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    config |= {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}
    edit_config(tmp_path, quantization_config=config)
    held = type(model).from_pretrained(tmp_path)
    for _ in range(2):
        with pytest.raises(sw.UnsupportedError, match=r"quantized.*hf\.load"):
            hf.accelerate(held)
        held(torch.tensor([[3, 1, 4]]))


def test_a_plain_checkpoint_that_is_not_whole(tmp_path):
    model = mixture("llama")
    model.save_pretrained(tmp_path)
    tensors = model.state_dict()
    rewrite(tmp_path, tensors | {DOWN: torch.ones(5, 96)})
    with pytest.raises(sw.InputError, match=rf"'{DOWN}' has shape \[5, 96\]"):
        hf.load(tmp_path)
    as_bin(tmp_path, {key: x for key, x in tensors.items() if key != DOWN})
    with pytest.warns(UserWarning, match=f"lacks '{DOWN}': random values"):
        hf.load(tmp_path)
    for task in ("generate", "embed"):
        with pytest.raises(sw.InputError, match=f"lacks the tensor '.*{DOWN[6:]}'"):
            hf.export(tmp_path, tmp_path / "task.sw", task=task)
    whole = (path := tmp_path / "pytorch_model.bin").read_bytes()
    for content in (b"", b"version of a Git LFS pointer", whole[:999], whole[:-999]):
        path.write_bytes(content)
        with pytest.raises(sw.InputError, match=r"Cannot (read the weights|load the checkpoint)"):
            hf.load(tmp_path)


def test_a_matrix_that_transformers_permute_is_refused(tmp_path, monkeypatch):
    loading = transformers.core_model_loading
    converter = loading.WeightConverter(DOWN, DOWN, operations=[loading.Interleave(0)])
    publish(tmp_path, mixture("llama"), (1, 999))
    mapping = "stridewise.hf.checkpoint_stacks.get_model_conversion_mapping"
    monkeypatch.setattr(mapping, lambda model: [converter])
    with pytest.raises(sw.UnsupportedError, match=f"'{DOWN}' cannot keep its codes.*Interleave"):
        hf.load(tmp_path)


def test_sentence_encoders_and_the_demo_get_the_scales_too(tmp_path):
    """`transformers` would ignore these, since config.json does not declare them."""
    model, tokenizer = (
        sentence_models.network(transformers.BertModel),
        sentence_models.tokenizer(frames=True),
    )
    expected = widened(tmp_path, type(model), publish(tmp_path, model, (1, 999)))
    tokenizer.save_pretrained(tmp_path)
    for source in (Source(tmp_path), Source(tmp_path, tokenizer)):
        same_weights(read_sentence_model(source)[0].model, expected)
    same_weights(demo._pretrained(str(tmp_path), ["fox"])[0], expected)

    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(sw.UnsupportedError, match="with an adapter"):
        hf.load(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    edit_config(tmp_path, quantization_config={"quant_method": "modelopt"})
    with pytest.raises(sw.UnsupportedError, match="'modelopt'"):
        hf.export(tmp_path, tmp_path / "model.sw", task="embed")
