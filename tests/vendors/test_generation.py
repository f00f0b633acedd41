"""The generation engine and the tasks on GPUs: on WebGPU's device, and with each stand-in."""

import copy
import functools
import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from families import models
from oracle import assert_close
from speech.whisper import Oracle, babble, save_tiny
from tasks import sentence_models
from tasks.writers import eager, expected, exported
from webgpu.conftest import native  # noqa: F401

import stridewise as sw
from stridewise import hf
from stridewise.cli import main
from stridewise.generation.engine import Engine
from stridewise.hf.steps import compile_engine
from vendors.conftest import EMULATED
from vendors.test_state import gpu  # noqa: F401

TOLERANCE = 1e-4
TEXTS = ["the rest, a bent vase", "a", "ab é 東!"]
KINDS = {
    "attention": ("llama", {"num_hidden_layers": 2}),
    "window": ("mistral", {"num_hidden_layers": 1}),
    "state space": ("mamba", {"num_hidden_layers": 1}),
    "convolution and attention": ("lfm2", {}),
    "experts": ("mixtral", {"num_hidden_layers": 1}),
}

slow = pytest.mark.slow
on_webgpu = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def build(kind):
    name, changes = KINDS[kind]
    return models.build(f"causal/{name}", **changes)


def assert_follows(model, logits, texts):
    last = [model(torch.tensor([x]), use_cache=False).logits[0, -1] for x in texts]
    assert_close(torch.from_numpy(logits), torch.stack(last), TOLERANCE)


def export(name, folder, **options):
    model, words = eager(name)
    return hf.export(model, folder / "a.sw", task="generate", tokenizer=words, **options)


@pytest.mark.parametrize(
    ("kind", "gpu"),
    [
        pytest.param(kind, target, marks=[slow] * ((kind, target) != ("attention", "webgpu")))
        for kind in KINDS
        for target in ("webgpu", *EMULATED)
    ],
    indirect=["gpu"],
)
def test_rows_branch_and_go_on_and_a_step_moves_only_tokens_and_logits(kind, gpu):  # noqa: F811
    model, long, short = build(kind), models.tokens(1, 9)[0].tolist(), [7, 8]
    engine = compile_engine(model, target=gpu.target, strict=True)
    rows = engine.start(2)
    assert_follows(model, rows.extend([long, short]), [long, short])

    rows.select([1, 0, 0])
    texts = [[*short, 7, 8], [*long, 9], [*long, 10]]
    assert_follows(model, rows.extend([[7, 8], [9], [10]]), texts)
    with pytest.raises(IndexError):  # With recurrent states, the first tokens have run by then.
        rows.extend([[7, 8], [7, 8], [7, engine.vocabulary]])
    rows.select([2])
    rows.extend([[11]]), gpu.moved()

    with mock.patch.object(type(engine.module.step.executable.parts[-1].run), "_prepare") as again:
        logits = rows.extend([[12]])
    assert_follows(model, logits, [[*long, 10, 11, 12]])
    assert gpu.moved() < logits.nbytes + 1024 and not again.called
    writes = [x for x in engine.module.step.report.kernels if x.ops[-1:] == ("index_put",)]
    pools = [x.schedule for x in writes if x.kind == "scatter" and "in place" in x.schedule]
    assert len(pools) >= sum(x.planes for x in engine.form.cache.pools)


@slow
@pytest.mark.parametrize("kind", ["attention", "convolution and attention"])
def test_a_token_makes_no_pipeline_and_no_bind_group(kind, native):  # noqa: F811
    rows = compile_engine(build(kind), target="webgpu").start(1)
    rows.extend([[7, 8, 9]]), rows.extend([[10]])

    with (
        mock.patch.object(native, "pipeline", wraps=native.pipeline) as pipeline,
        mock.patch.object(native, "bind", wraps=native.bind) as bind,
    ):
        for token in range(24):
            rows.extend([[token]])
        assert not pipeline.called and not bind.called
        rows.extend([[7] * 40])
        assert bind.called


@slow
def test_a_cache_that_outgrows_a_binding_is_refused_and_left_as_it_was(native):  # noqa: F811
    model = build("attention")
    rows = compile_engine(model, target="webgpu").start(1)
    rows.extend([[7, 8, 9]])

    with (
        mock.patch.object(native, "most_bytes", 1 << 14),
        pytest.raises(sw.UnsupportedError, match=r"(?s)batch of 1 with up to 203.*can bind only"),
    ):
        rows.extend([[7] * 200])

    assert_follows(model, rows.extend([[10]]), [[7, 8, 9, 10]])


@slow
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_file_gives_the_texts_of_transformers(name, gpu, tmp_path):  # noqa: F811
    assert export(name, tmp_path, target=gpu.target).report["step"].error < TOLERANCE
    task, _ = sw.load(tmp_path / "a.sw"), gpu.moved()

    for how in {"num_beams": 1}, {"num_beams": 2, "num_return_sequences": 2}:
        texts = [expected(name, x, max_new_tokens=4, **how) for x in TEXTS]
        assert task.generate(TEXTS, max_new_tokens=4, **how) == texts
    assert gpu.moved()


@slow
def test_a_file_for_the_cpu_is_loaded_for_a_gpu(gpu):  # noqa: F811
    task = sw.load(exported("llama"), target=gpu.target)

    assert task.generate("ab", max_new_tokens=4) == expected("llama", "ab", max_new_tokens=4)
    assert gpu.moved()


@slow
def test_steps_that_write_their_states_are_loaded_for_the_cpu(tmp_path):
    model = build("convolution and attention")
    engine = compile_engine(model, target="cuda")
    engine.module.save(tmp_path / "a.sw")
    rows = Engine(sw.load(tmp_path / "a.sw", target="cpu"), engine.layout).start(1)

    rows.extend([[7, 8, 9]]), rows.select([0, 0]), rows.extend([[10], [11]])

    assert_follows(model, rows.extend([[5], [6]]), [[7, 8, 9, 10, 5], [7, 8, 9, 11, 6]])
    assert engine.form.writes_states


@slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_rounded_weights_give_the_logits_of_the_cpu(weights, gpu):  # noqa: F811
    model = models.build("causal/llama", num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    engines = [compile_engine(model, target=x, weights=weights) for x in (gpu.target, "cpu")]
    rows = [x.start(1) for x in engines]

    for tokens in [7, 8, 9], [10]:
        assert_close(*(torch.from_numpy(x.extend([tokens])) for x in rows), TOLERANCE)
    assert engines[0].module.step.report.weight_bytes < 2 * model.num_parameters()


@slow
@on_webgpu
def test_the_commands_need_no_gpu_to_compile_and_no_torch_to_generate(tmp_path, capsys):
    for part in eager("llama"):
        part.save_pretrained(tmp_path / "model")
    file, turn = str(tmp_path / "chat.sw"), [{"role": "user", "content": "12"}]
    words = [str(tmp_path / "model"), "--task", "generate", "--target", "webgpu", "-o", file]
    with mock.patch("stridewise.runtime.gpu.adapter._open", side_effect=sw.Error("No device.")):
        assert main(["compile", *words]) == 0
    script = "import sys; sys.modules.update(torch=None); import stridewise.cli.__main__"
    command = [sys.executable, "-c", script, "generate", file, "12", "-n", "5", "--json"]

    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    assert json.loads(printed)["text"] == expected("llama", turn, max_new_tokens=5)
    assert re.search("Not checked.*No device", capsys.readouterr().out)


@slow
@pytest.mark.parametrize("is_file", [True, False])
def test_the_command_takes_a_target(is_file, native, tmp_path, capsys):  # noqa: F811
    for part in eager("llama"):
        part.save_pretrained(tmp_path)
    model = exported("llama") if is_file else str(tmp_path)
    words = ["generate", model, "ab", "--raw", "-n", "5", "--target"]

    for target in "cpu", "webgpu":
        with mock.patch.object(native, "run", wraps=native.run) as run:
            assert main([*words, target]) == 0
        assert capsys.readouterr().out == expected("llama", "ab", max_new_tokens=5) + "\n"
        assert run.called == (target == "webgpu")


@slow
@pytest.mark.parametrize("family", ["causal/llama", "causal/lfm2", "seq2seq/t5"])
def test_an_accelerated_model_generates_through_the_engine(family, gpu):  # noqa: F811
    model = models.build(family)
    fast = hf.accelerate(copy.deepcopy(model), target=gpu.target, strict=True)
    how = models.arguments(family, model, 2, 6) | {"max_new_tokens": 3, "num_beams": 2}
    how |= {"output_logits": True, "return_dict_in_generate": True}

    found, wanted = fast.generate(**how), model.generate(**how)

    assert_close(found.logits, wanted.logits, TOLERANCE)
    (steps,) = (x for x in hf.report(fast).builds if x.entry == "generate")
    assert steps.report.error < TOLERANCE and gpu.moved()
    if not model.config.is_encoder_decoder:
        mask = torch.nn.functional.pad(how["attention_mask"], (0, 3), value=1)
        step = {"input_ids": models.tokens(4, 1), "attention_mask": mask.repeat_interleave(2, 0)}
        assert_close(*(model(**step, cache=x.cache).logits for x in (found, wanted)), TOLERANCE)


@slow
def test_speech_is_transcribed(gpu, tmp_path):  # noqa: F811
    save_tiny(tmp_path)
    task = hf.export(tmp_path, tmp_path / "a.sw", task="transcribe", target=gpu.target)
    assert task.report["step"].error < TOLERANCE and gpu.moved()

    found = sw.load(tmp_path / "a.sw").transcribe(babble(1.5), max_new_tokens=6)

    assert found.text == Oracle(tmp_path).transcribe(babble(1.5), max_new_tokens=6)[0] != ""
    assert gpu.moved()


@slow
def test_texts_are_embedded(gpu, tmp_path):  # noqa: F811
    model, texts = sentence_models.everything(tmp_path), sentence_models.texts(4)
    task = hf.export(model, tmp_path / "a.sw", task="embed", target=gpu.target)
    assert task.report["forward"].error < TOLERANCE and gpu.moved()

    found = sw.load(tmp_path / "a.sw").embed(texts)

    np.testing.assert_allclose(found, model.encode(texts), atol=2e-5, rtol=1e-4)
    assert gpu.moved()


@slow
@pytest.mark.parametrize("task", ["generate", "embed"])
def test_an_export_is_refused_if_the_device_is_wrong_but_not_if_it_is_missing(
    task,
    native,  # noqa: F811
    tmp_path,
):
    model, words = (
        eager("llama") if task == "generate" else (sentence_models.everything(tmp_path), None)
    )
    write = functools.partial(
        hf.export, model, tmp_path / "a.sw", task=task, tokenizer=words, target="webgpu"
    )
    run = native.run

    def spoil(dispatches, results):
        run(dispatches, results)
        max((x for _, x in results), key=len).view(np.float32)[0] += 0.5

    write()  # Its verdict must not be kept.
    with mock.patch.object(native, "run", spoil), pytest.raises(sw.MismatchError):
        write()
    with mock.patch("stridewise.runtime.gpu.adapter._open", side_effect=sw.Error("No device.")):
        assert any("No device" in x.unchecked for x in write().report.values())
    with mock.patch("stridewise.runtime.gpu.adapter._open", side_effect=AssertionError):
        assert all(x.error is None for x in write(check=False).report.values())


@slow
@pytest.mark.parametrize(
    ("dtype", "option"), [(torch.float32, "+tf32"), (torch.bfloat16, ""), (torch.float16, "")]
)
def test_the_check_allows_for_the_rounding_of_matrix_instructions(dtype, option, plug_in):
    plug_in("cuda:sm_90")
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
    model = models.build("causal/llama", **sizes).to(dtype)

    engine = compile_engine(model, target=f"cuda:sm_90{option}")

    assert TOLERANCE < engine.module.step.report.error < 0.05


@slow
def test_a_software_driver_checks_no_large_model(native, monkeypatch):  # noqa: F811
    monkeypatch.setattr("stridewise.verification.check._MOST_PARAMETERS_IN_SOFTWARE", 1000)
    assert native.is_software or "llvmpipe" not in native.name

    report = compile_engine(eager("llama")[0], target="webgpu").module.step.report

    assert ("software driver" in (report.unchecked or "")) == native.is_software
