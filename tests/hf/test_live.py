"""An accelerated model goes on giving eager's results while it is changed."""

import copy
import functools
import gc
import pickle
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from oracle import assert_close
from torch.nn.utils import prune

import stridewise as sw
from hf.test_forward import Tiny, builds, ids, twins
from stridewise import hf
from stridewise.hf import codes, forward, loans
from stridewise.hf.build_cache import BuildCache

pytestmark = pytest.mark.filterwarnings("error:PyTorch will run")
PROMPT = torch.tensor([[3, 4, 5]])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def traces(monkeypatch):
    made, compile_call = [], forward.compile_call

    def counted(*args):
        made.append(args[2].kind)
        return compile_call(*args)

    monkeypatch.setattr(forward, "compile_call", counted)
    return made


def llama(**settings):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, initializer_range=0.3, eos_token_id=None, **settings
    )
    return transformers.LlamaForCausalLM(config).eval()


class Scaled(Tiny):
    def __init__(self):
        super().__init__()
        self.scale = self.config.shift = 1.0

    def forward(self, ids):
        return self.head(self.table(ids)) * self.scale + self.config.shift


def test_settings_and_code_are_followed_and_their_builds_are_kept(traces, monkeypatch):
    fast, eager = twins(Scaled(), strict=True)
    x = ids(2, 5)
    for change, count in (
        (lambda m: None, 1),
        (lambda m: setattr(m, "scale", 2.0), 2),
        (lambda m: setattr(m, "scale", 1.0), 2),
        (lambda m: setattr(m, "note", object()), 2),
        (lambda m: m.train().eval().state_dict()["head.bias"].numpy(), 2),
        (lambda m: setattr(m.config, "shift", 3.0), 3),
        (lambda m: monkeypatch.setattr(Scaled, "forward", lambda m, ids: m.table(ids)), 4),
        (lambda m: m.table.weight.data.numpy().put(4 * int(x[0, 0]), 9), 5),
    ):
        change(fast), change(eager)
        assert_close(fast(x), eager(x))
        assert len(traces) == count


def test_a_model_that_keeps_changing_waits_to_be_compiled(traces, monkeypatch):
    monkeypatch.setattr("stridewise.hf.build_cache._FREE_CHANGES", 1)
    fast, eager = twins(Scaled())
    x = ids(2, 5)
    with pytest.warns(match="keeps changing"):
        for scale in range(6):
            fast.scale = eager.scale = scale
            assert_close(fast(x), eager(x))
    assert len(traces) == 1
    assert_close(fast(x), eager(x))
    assert len(builds(fast)) == 1


class Summing(Tiny):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, ids, how):
        step = self.head(self.table(ids)).sum((0, 1))
        if how != "read":
            self.total = self.total + step if how == "assign" else self.total.add_(step)
        return self.total + step


@pytest.mark.parametrize("how", ["write", "assign"])
def test_a_buffer_that_forward_changes_outdates_only_the_builds_that_read_it(how, traces):
    fast, eager = twins(Summing(), strict=True)
    for x in (ids(2, 5), ids(2, 5), ids(3, 4)):
        assert_close(fast(x, how), eager(x, how))
    fast.total.data[0] = eager.total.data[0] = 7
    for each in (how, "read", how, "read"):
        assert_close(fast(x, each), eager(x, each))
    assert len(traces) == 3


class Counting(Tiny):
    calls = 0

    def forward(self, ids):
        self.calls += 1
        return self.table(ids) + self.calls


def test_state_in_python_is_left_to_pytorch_after_one_attempt(traces):
    fast, eager = twins(Counting())
    x = ids(2, 5)
    with pytest.warns(match="calls"):
        for _ in range(4):
            assert_close(fast(x), eager(x))
    assert len(traces) == 1


class Branching(Scaled):
    def forward(self, ids):
        x = self.table(ids)
        return torch.cond(ids.sum() >= 0, lambda x: self.head(x) * self.scale, self.head, (x,))


def test_a_setting_that_is_read_in_a_branch():
    fast, x = hf.accelerate(Branching(), strict=True), ids(2, 5)
    for fast.scale in (1.0, 2.0):
        assert_close(fast(x), fast.head(fast.table(x)) * fast.scale)


class Off(Tiny):
    def forward(self, ids):
        return self.table(ids) + torch.compiler.is_compiling()


def test_a_build_that_disagrees_with_eager_is_not_used(traces):
    fast, eager = twins(Off())
    x = ids(2, 5)
    with pytest.warns(match="disagrees with eager"):
        assert_close([fast(x), fast(x)], [eager(x)] * 2)
    assert len(traces) == 1 and not builds(fast)
    assert_close(hf.accelerate(fast, check=False)(x), eager(x) + 1)
    assert builds(fast)[0].report.unchecked


def test_other_tracers_and_transforms_see_the_model_itself():
    fast, eager = twins(Scaled())
    x = ids(2, 5)
    assert_close(torch.export.export(fast, (x,)).module()(x), eager(x))
    assert_close(torch.compile(fast, backend="eager", fullgraph=True)(x), eager(x))

    def gradients(model):
        weights = dict(model.named_parameters())
        return torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(weights)

    assert_close(gradients(fast), gradients(eager))


def test_dynamo_traces_a_decorated_forward():
    config = transformers.BertConfig(
        vocab_size=128, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    fast, eager = twins(transformers.BertModel(config).eval())
    x = ids(2, 5)
    assert_close(torch.compile(lambda x: fast(x)[0], backend="eager")(x), eager(x)[0])


def test_hooks_for_all_modules():
    fast, eager = twins(Tiny())
    x = ids(2, 5)

    def double(module, args, result):
        return 2 * result if isinstance(result, torch.Tensor) else None

    with torch.nn.modules.module.register_module_forward_hook(double), pytest.warns(match="hooks"):
        assert_close(fast(x), eager(x))


def test_a_weight_that_must_be_read_at_each_call_is_reported(monkeypatch):
    monkeypatch.setattr("stridewise.hf.build_cache._SLOW_BYTES", 100)
    fast, x = hf.accelerate(Tiny(), check=False), ids(2, 5)
    array = fast.table.weight.detach().numpy()
    with pytest.warns(match="something else holds their memory") as caught:
        before = fast(x).logits
        array *= 1
        assert_close(fast(x).logits, before)
    assert len(caught) == 1


def test_a_replaced_layer_is_freed():
    fast, x = hf.accelerate(Tiny(), strict=True), ids(2, 5)
    fast(x)
    old, fast.head = weakref.ref(fast.head.weight), torch.nn.Identity().eval()
    assert_close(fast(x).logits, fast.table(x))
    gc.collect()
    assert old() is None


def lora(**settings):
    return peft.LoraConfig(r=2, init_lora_weights=False, **settings)


def test_adapters_are_disabled_switched_and_merged(traces):
    eager = peft.get_peft_model(Tiny(), lora(target_modules=["head"]))
    eager.add_adapter("other", lora(target_modules=["head", "table"]))
    fast, eager = twins(eager.eval(), strict=True)
    x, seen = ids(2, 5), []

    def compare():
        seen.append(eager(x).logits)
        assert_close(fast(x).logits, seen[-1])

    for _ in range(2):
        compare()
        with fast.disable_adapter(), eager.disable_adapter():
            compare()
    assert len(traces) == 2 and not torch.allclose(*seen[:2])
    for change in (
        lambda m: m.set_adapter("other"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
    ):
        change(fast), change(eager)
        compare()
    fast, eager = fast.merge_and_unload(), eager.merge_and_unload()
    compare()


def test_a_change_in_the_midst_of_generating():
    def generate(model):
        def edit(tokens, scores):
            if tokens.shape[1] == 5:
                model.lm_head.weight.data.neg_()
            return scores

        how = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(PROMPT, logits_processor=[edit], **how).logits

    fast, eager = twins(llama(), strict=True, check=False)
    assert_close(generate(fast), generate(eager))

    with mock.patch.object(
        BuildCache, "current", autospec=True, side_effect=BuildCache.current
    ) as looks:
        fast.generate(
            PROMPT, max_new_tokens=5, stopping_criteria=[transformers.MaxLengthCriteria(7)]
        )
    assert looks.call_count == 1


def narrow_twins():
    """The second is an ordinary model with the same rounded values."""
    eager = llama(tie_word_embeddings=True)
    fast = hf.accelerate(copy.deepcopy(eager), weights="int8", strict=True)
    for name, parameter in eager.named_parameters():
        layer, _, attribute = name.rpartition(".")
        parameter.copy_(getattr(fast.get_submodule(layer), attribute))
    return fast, eager


def in_pytorch(model):
    """Its layers one by one, so that nothing is compiled."""
    mlp = model.model.layers[0].mlp
    return model.lm_head(mlp(model.model.embed_tokens(PROMPT)))


def add_in_place(model):
    model.lm_head.weight += 1


def write_later(model):
    array = model.lm_head.weight.detach().numpy()
    in_pytorch(model)
    array[3, 0] = 5


def merge(model):
    peft.get_peft_model(model, lora(target_modules=["up_proj"])).merge_and_unload().eval()


EDITS = {
    "one element": lambda m: m.model.embed_tokens.weight.data[3].__setitem__(0, 5),
    "+=": add_in_place,
    "a kept array": write_later,
    "new data": lambda m: setattr(m.lm_head.weight, "data", torch.ones(16, 16)),
    "untied": lambda m: setattr(m.lm_head, "weight", torch.nn.Parameter(torch.ones(16, 16))),
    "tied": lambda m: setattr(m.model.layers[0].mlp.up_proj, "weight", m.lm_head.weight),
    "loaded": lambda m: m.load_state_dict({"lm_head.weight": torch.eye(16)}, strict=False),
    "resized": lambda m: m.resize_token_embeddings(20, mean_resizing=False),
    "merged": merge,
    "pruned": lambda m: prune.l1_unstructured(m.model.layers[0].mlp.up_proj, "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_a_narrow_weight_is_kept(edit):
    fast, eager = narrow_twins()
    for model in (fast, eager):
        torch.manual_seed(0)
        EDITS[edit](model)
    for model in (copy.deepcopy(fast), fast):
        assert_close(in_pytorch(model), in_pytorch(eager))
    assert fast.model.layers[0].mlp.down_proj.weight_codes.dtype == torch.int8


def test_narrow_weights_are_compiled_again_only_for_an_edit(traces):
    model = Tiny()
    model.table, model.head = torch.nn.Embedding(9, 16), torch.nn.Linear(16, 3)
    fast, x = hf.accelerate(model.eval(), weights="int8", strict=True), ids(2, 5)
    before, copy_read = fast(x).logits, weakref.ref(fast.head.weight)
    fast.table.weight.numpy().sum()
    assert_close(fast(x).logits, before)
    assert len(traces) == 1 and copy_read() is None and not loans._loans

    fast.head.weight.data.zero_()
    assert_close(fast(x).logits, fast.head.bias.expand(2, 5, 3))
    assert hf.accelerate(fast, weights="int8").head.weight_codes.dtype == torch.int8
    with pytest.raises(sw.InputError, match="must be a Parameter"):
        fast.head.weight = torch.ones(3, 16)


def test_pytorch_widens_narrow_weights_once_and_follows_their_codes(monkeypatch):
    fast, eager = narrow_twins()
    hf.accelerate(fast).model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(match="forward hooks"):
        assert_close(fast(PROMPT).logits, eager(PROMPT).logits)
    with mock.patch.object(codes.Codes, "dequantized", side_effect=AssertionError):
        assert torch.equal(*(x.generate(PROMPT, max_new_tokens=3) for x in (fast, eager)))

    fast.model.layers[0].mlp.up_proj.weight_scales.data *= 2
    eager.model.layers[0].mlp.up_proj.weight.data *= 2
    assert_close(fast(PROMPT).logits, eager(PROMPT).logits)

    for model in (fast, eager):
        hook = model.model.norm.register_forward_hook(
            functools.partial(double_a_row, model.lm_head)
        )
        model(PROMPT)
        hook.remove()
    assert_close(fast.state_dict()["lm_head.weight"], eager.lm_head.weight)

    monkeypatch.setattr(loans, "_IDLE_CALLS", 1)
    wide = fast.forward.__wrapped__.build_cache.wide
    with wide.in_use():
        copy_read = weakref.ref(fast.model.layers[0].mlp.up_proj.weight)
    wide.count_call()
    assert copy_read() is not None
    wide.count_call()
    assert copy_read() is None


def double_a_row(layer, *_):
    layer.weight.data[3] *= 2


def test_other_tables_are_not_rounded():
    model, angles = Tiny(), torch.rand(9, 16, dtype=torch.float64)
    model.table, model.head = torch.nn.Embedding(9, 16), torch.nn.Linear(16, 3)
    model.shared, model.own = model.table.weight, torch.nn.Parameter(angles.float())
    model.register_buffer("precise", angles.clone())
    hf.accelerate(model, weights="bfloat16")
    assert model.table.weight is model.shared and model.head.weight_codes.dtype == torch.bfloat16
    assert torch.equal(model.own, angles.float()) and torch.equal(model.precise, angles)


def test_pickles_of_the_first_release():
    """The file maps `weights` to a Llama that was accelerated with them, its input and logits."""
    pickled = pickle.loads(Path(__file__).with_name("version1.pickle").read_bytes())
    for model, prompt, logits in pickled.values():
        assert_close(model(prompt).logits, logits)
        assert model.generate(prompt, max_new_tokens=1)[0, -1] == logits[0, -1].argmax()
        assert len(builds(model)) == 1
        model.lm_head.weight.zero_()
        assert not copy.deepcopy(model).model.embed_tokens.weight.any()
    assert [*pickled] == [None, "int8"]


def test_a_patched_functional_and_a_registered_attention():
    eager = llama()
    fast = hf.accelerate(copy.deepcopy(eager))
    sdpa = transformers.AttentionInterface._global_mapping["sdpa"]

    def halved(*args, **kwargs):
        return sdpa(*args, **kwargs)[0] / 2, None

    before = fast(PROMPT, use_cache=False).logits
    for patch in (
        mock.patch.object(torch.nn.functional, "silu", lambda x, inplace=False: x.tanh()),
        mock.patch.dict(transformers.AttentionInterface._global_mapping, sdpa=halved),
    ):
        with patch:
            expected = eager(PROMPT).logits
            assert not torch.allclose(expected, before)
            assert_close(fast(PROMPT, use_cache=False).logits, expected, 1e-4)


def test_a_forward_that_records_runs_in_pytorch():
    model, seen = hf.accelerate(llama()), []
    mlp = model.model.layers[0].mlp
    plain = mlp.forward
    mlp.forward = lambda x: seen.append(y := plain(x)) or y

    with pytest.warns(UserWarning, match="records tensors in 'seen'"):
        model(PROMPT, use_cache=False)
    seen.clear()
    model(PROMPT, use_cache=False)
    assert [type(x) for x in seen] == [torch.Tensor]


class Asking(Tiny):
    def forward(self, ids):
        return self.table(ids) + torch.is_grad_enabled() + 2 * self.table.weight.requires_grad


def test_a_model_may_ask_autograd_what_it_records():
    (fast, eager), x = twins(Asking()), ids(2, 5)
    with torch.enable_grad(), pytest.warns(UserWarning, match="is_grad_enabled at .*test_live"):
        assert_close(fast(x), eager(x))
    with torch.inference_mode():
        assert_close(fast(x), eager(x))
    assert hf.report(fast).compiles == 1
    assert_close(fast.requires_grad_(False)(x), eager.requires_grad_(False)(x))


@pytest.mark.slow
def test_a_step_is_not_used_in_a_mode_that_changes_it():
    fast, eager = twins(llama())
    for norm in fast.model.norm, eager.model.norm:
        norm.forward = lambda x: x + torch.is_inference_mode_enabled()
    assert_close(fast(PROMPT).logits, eager(PROMPT).logits)
    with torch.inference_mode(), pytest.warns(UserWarning, match="PyTorch will run"):
        assert_close(fast(PROMPT).logits, eager(PROMPT).logits)
