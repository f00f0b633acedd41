"""A model that was compiled before is not traced again, unless anything about it has changed."""

import collections
import copy
import functools
import logging
import math
import os
import threading
import types

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from hf.test_forward import Tiny, ids
from hf.test_live import PROMPT, Summing, llama
from stridewise import hf
from stridewise.hf.fingerprint import Fingerprint, Uncertain

pytestmark = pytest.mark.filterwarnings("error:PyTorch will run")
SCALE = 2.0
SETTINGS = types.SimpleNamespace(shift=1.0)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    with torch.no_grad():
        yield


@pytest.fixture
def work(caplog):
    """Gives the slow phases since it was last called."""
    caplog.set_level(logging.INFO, "stridewise")

    def since():
        phases = {x.split()[0] for x in caplog.messages} & {"tracing", "checking"}
        caplog.clear()
        return phases

    return since


def tuned(model):
    model = copy.deepcopy(model)
    for x in model.parameters():
        x.add_(torch.randn_like(x) / 10)
    return model


def run(model, *args, **options):
    """Call an accelerated copy, and compare it with the model."""
    fast = hf.accelerate(copy.deepcopy(model), strict=True, **options)
    assert_close(fast(*args), copy.deepcopy(model)(*args))
    return fast


def test_a_decoder_is_traced_once_and_checked_once_for_each_set_of_weights(work, tmp_path):
    model = llama()
    tuned(model).save_pretrained(tmp_path / "tuned")
    model.save_pretrained(tmp_path / "base")
    how = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for name, expected in (
        ("base", {"tracing", "checking"}),
        ("base", set()),
        ("tuned", {"checking"}),
    ):
        eager = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        fast = hf.load(tmp_path / name, strict=True)
        assert_close(fast.generate(PROMPT, **how).logits, eager.generate(PROMPT, **how).logits)
        assert work() == expected
        assert fast.forward.builds[0].report.error < 1e-5


def helper(x):
    return x * SCALE + SETTINGS.shift


class Own(Tiny):
    factor = 3

    def __init__(self):
        super().__init__()
        self.scale, self.act = 1.0, "tanh"
        self.offsets = torch.arange(3.0)
        self.gain = torch.nn.Parameter(torch.ones(2))

    def forward(self, ids):
        x = getattr(F, self.act)(self.head(self.table(ids))) * self.scale * self.factor
        x = x.flip(1) if ids.shape[1] > 6 else x
        return helper(x) + self.offsets * math.sqrt(self.gain.tolist()[1])


def test_a_cached_forward_serves_other_sizes_and_is_watched(work):
    model = Own().eval()
    run(model, ids(2, 5))
    assert work() == {"tracing", "checking"}
    fast = run(model, x := ids(3, 4))
    assert not work()
    fast.scale = model.scale = 2.0
    assert_close(fast(x), model(x))
    assert "tracing" in work()
    for expected in {"tracing", "checking"}, set():
        run(model, ids(2, 9))
        assert work() == expected


def test_a_small_weight_counts_only_if_python_reads_it(work):
    model = Own().eval()
    run(model, x := ids(2, 5), check=False)
    work()
    model.head.bias.add_(1)
    run(model, x, check=False)
    assert not work()
    model.gain[1] = 4
    run(model, x, check=False)
    assert work() == {"tracing"}


def test_a_cached_program_writes_to_the_state_of_the_model_that_finds_it(work):
    model, x = Summing().eval(), ids(2, 5)
    first = run(model, x, "write")
    total = first.total.clone()
    work()
    second = run(model, x, "write")
    assert not work()
    model(x, "write")
    assert_close(second(x, "write"), model(x, "write"))
    assert torch.equal(first.total, total)


LIBRARY = torch.library.Library("stridewise_captures", "DEF")
LIBRARY.define("scaled(Tensor x) -> Tensor")
LIBRARY.impl("scaled", helper, "CompositeImplicitAutograd")


class Hiding(Tiny):
    def forward(self, ids):
        return torch.ops.stridewise_captures.scaled(self.table(ids))


def test_a_trace_that_ran_code_beyond_the_fingerprint_is_not_kept(work, monkeypatch):
    model, x = Hiding().eval(), ids(2, 5)
    run(model, x, check=False)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    run(model, x, check=False)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def with_adapter(model, _):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def untie(model, _):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())


def patching(owner, name):
    return lambda _, patch: patch.setattr(owner, name, doubled(getattr(owner, name)))


def test_each_change_to_a_library_model_changes_its_fingerprint(monkeypatch):
    def attention(m):
        return m.model.layers[0].self_attn

    changes = [
        lambda _, patch: patch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "0"),
        lambda m, _: setattr(m.config, "sliding_window", 2),
        lambda m, _: m.config.rope_parameters.update(rope_theta=5.0),
        lambda m, _: setattr(attention(m), "scaling", 0.5),
        lambda m, _: m.set_attn_implementation("eager"),
        lambda m, _: m.model.norm.register_forward_hook(lambda _, __, out: -out),
        lambda m, _: setattr(attention(m).q_proj, "forward", doubled(attention(m).q_proj.forward)),
        lambda m, _: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
        untie,
        lambda m, _: m.resize_token_embeddings(20, mean_resizing=False),
        lambda m, _: m.double(),
        with_adapter,
        lambda m, _: m.disable_adapters(),
        patching(modeling_llama, "rotate_half"),
        patching(modeling_llama.LlamaRMSNorm, "forward"),
        patching(torch.nn.Linear, "forward"),
        patching(F, "linear"),
        patching(torch, "rsqrt"),
        patching(torch.Tensor, "pow"),
        lambda _, patch: patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", helper),
    ]
    model = llama(tie_word_embeddings=True)
    digests = [Fingerprint(model).digest]
    assert " at 0x" not in repr(Fingerprint(model)._rows), "another process has other addresses"
    Summing()  # `transformers` registers each class that it meets.
    assert Fingerprint(tuned(model)).digest == digests[0]
    for number, change in enumerate(changes):
        change(model, monkeypatch)
        digests.append(Fingerprint(model).digest)
        assert digests[-1] not in digests[:-1], number


def test_each_change_to_the_users_code_changes_the_fingerprint(monkeypatch):
    model = Own()
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 2),
        lambda: monkeypatch.setattr(SETTINGS, "shift", -0.0),
        lambda: monkeypatch.setattr(SETTINGS, "shift", 0.0),
        lambda: monkeypatch.setattr(helper, "__code__", (lambda x: x).__code__),
        lambda: monkeypatch.setattr(Own, "factor", 4),
        lambda: monkeypatch.setattr(F, "tanh", doubled(F.tanh)),
        lambda: monkeypatch.setattr(math, "sqrt", math.log),
        lambda: model.offsets.add_(1),
        lambda: monkeypatch.setattr(Own, "read_by_getattr", 1, raising=False),
        lambda: setattr(model, "steps", collections.OrderedDict(a=1, b=2)),
        lambda: model.steps.move_to_end("a"),
    ]
    digests = {Fingerprint(model).digest}
    for change in changes:
        change()
        digests.add(Fingerprint(model).digest)
    assert len(digests) == 1 + len(changes)
    with torch.device("cpu"):
        assert Fingerprint(model).digest not in digests


def importing():
    import some_settings

    return some_settings


@pytest.mark.parametrize(
    "held",
    [
        threading.Lock(),
        lambda: os.path.exists("flag"),
        lambda: np.genfromtxt("scales.txt"),
        lambda: torch.are_deterministic_algorithms_enabled(),
        functools.cache(helper),
        importing,
    ],
)
def test_a_model_that_may_read_anything_else_has_no_fingerprint(held):
    model = Own()
    model.held = held
    with pytest.raises(Uncertain):
        Fingerprint(model)
