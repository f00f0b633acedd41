"""Programs captured from PyTorch, printed and read back."""

import pytest
import torch
import transformers
from fuzz.graphs import random_graph, varies
from torch import nn
from torch.export import Dim

import stridewise as sw
from mlir.upstream import FORMS, assert_close, assert_round_trips, linalg_ops


def through_upstream(program, upstream) -> sw.Program:
    assert_round_trips(program)
    return sw.parse(upstream.opt(program, "--mlir-print-op-generic"))


def bert():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=48,
    )
    ids = torch.randint(0, 50, (2, 9))
    return transformers.BertModel(config), (ids, (ids % 4 > 0).long())


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetModel(config), (torch.randn(1, 3, 32, 32),)


@pytest.mark.parametrize("make", [bert, resnet])
def test_generic_form_compiles_to_the_same_kernels(make, upstream):
    model, args = make()
    for weights in model.state_dict().values():  # As after training: no two elements alike.
        if weights.is_floating_point():
            weights += torch.rand_like(weights) / 10
    program = sw.capture(model.eval(), args)
    generic = sw.morph(program, to="generic")
    assert set(linalg_ops(generic)) == {"generic"}
    direct, parsed = sw.compile(program), sw.compile(through_upstream(generic, upstream))
    schedules = [[(k.kind, k.schedule) for k in x.report.kernels] for x in (direct, parsed)]
    assert schedules[0] == schedules[1]
    with torch.no_grad():
        assert_close(parsed(*args), model(*args).to_tuple(), 1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed, upstream):
    graph, outputs = random_graph(seed, is_dynamic=seed % 2 == 0)
    scope = dict(graph.worlds[0])
    exec(graph.source(outputs), scope)
    args = [scope[x.name] for x in graph.inputs]
    shapes = [{i: Dim.AUTO for i, n in enumerate(x.shape) if varies(n)} for x in graph.inputs]
    program = sw.capture(scope["model"], args, dynamic_shapes=shapes)
    parsed = through_upstream(sw.morph(program, to=FORMS[seed % 3]), upstream)
    assert_close(sw.interpret(parsed, *args), sw.interpret(program, *args))


def test_size_ranges_and_argument_names_travel(upstream):
    def halves(tokens, scale):
        return (tokens[:, ::2] * scale).flatten(), tokens.cumsum(1).sort(1, descending=True)[1]

    half = Dim("half", min=2, max=8)
    shapes = {"tokens": {0: Dim("batch", min=2, max=5), 1: 2 * half + 1}, "scale": None}
    program = sw.capture(halves, (torch.randn(3, 7), torch.randn(1)), dynamic_shapes=shapes)
    compiled = sw.compile(through_upstream(program, upstream))
    tokens, scale = torch.randn(5, 11), torch.randn(1)
    assert_close(compiled(scale=scale, tokens=tokens), halves(tokens, scale))
    with pytest.raises(sw.InputError, match=r"'tokens' is 6.*from 2 to 5"):
        compiled(torch.randn(6, 11), scale)
    with pytest.raises(sw.InputError, match="'tokens' is 10"):
        compiled(torch.randn(5, 10), scale)


def test_signedness_travels(upstream):
    def mix(a, b):
        return torch.maximum(a, b) // 3, a.float(), a < b, a.sort()[0], a.amax(), a.to(torch.int8)

    a, b = torch.randint(0, 256, (2, 40), dtype=torch.uint8)
    program = through_upstream(sw.capture(mix, (a, b)), upstream)
    assert_close(sw.compile(program)(a, b), mix(a, b))
    expected = tuple(x.numpy() for x in mix(a, b))
    assert_close(upstream.run(program, [a.numpy(), b.numpy()], expected), expected)


def test_written_inputs_travel(upstream):
    def accumulate(total, x):
        total.add_(x)
        return x * 2

    total, x = torch.randn(2, 5)
    program = sw.capture(accumulate, (total.clone(), x.clone()))
    written = total.clone()
    assert_close(sw.compile(through_upstream(program, upstream))(written, x.clone()), x * 2)
    assert_close(written, total + x)


def test_a_buffer_that_the_model_writes_becomes_an_argument(upstream):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            self.count += 1
            return x + self.count

    x, count = torch.randn(3), torch.tensor([4.0])
    compiled = sw.compile(through_upstream(sw.capture(Counter(), (x,)), upstream))
    assert_close((compiled(x, count), count), (x + 5, torch.tensor([5.0])))


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_prints_as_scf_if(sign, upstream):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cumsum(0), (x,))

    x = sign * torch.rand(6)
    program = sw.capture(branch, (x,))
    assert "scf.if" in str(program)
    assert_close(sw.compile(through_upstream(program, upstream))(x), branch(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.rfft(x).abs() + 1,
        lambda x: torch.nonzero(x > 0).float().exp(),
        lambda x: x * x.sum().long().item(),
    ],
    ids=["complex", "a size from data", "a number from data"],
)
def test_fallbacks_print_as_calls_to_declarations(function, upstream):
    x = torch.randn(8)
    program = through_upstream(sw.capture(function, (x,)), upstream)
    assert "func.func private @" in str(program)
    with pytest.raises(sw.UnsupportedError, match="only declares"):
        sw.interpret(program, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fnuz])
def test_narrow_floats(dtype, upstream):
    weight, x = torch.randn(5, 7).to(dtype), torch.randn(5, 7)

    def scaled(x):
        return (x.to(dtype).float() * weight.float()).double().to(dtype).float()

    program = through_upstream(sw.capture(scaled, (x,)), upstream)
    assert_close(sw.compile(program)(x), scaled(x), 0)


def test_an_edited_loop_is_read_as_it_now_stands():
    x = torch.randn(5)
    text = str(sw.capture(lambda x: x.cumsum(0), (x,)))
    assert 'stridewise.combiner = "add"' in text
    assert_close(sw.interpret(sw.parse(text.replace("arith.addf", "arith.mulf")), x), x.cumprod(0))
