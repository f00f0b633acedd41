"""Programs know their weights by name, and builds share packed weights that are equal."""

import gc
import mmap
import multiprocessing
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from families import models
from oracle import agrees, assert_close
from torch import nn

import stridewise as sw
from stridewise import hf
from stridewise.errors import VerificationError
from stridewise.runtime.allocation import HUGE_PAGE, allocate_parts
from stridewise.runtime.executable import Part
from stridewise.support.debug_hooks import recording


def layers(width=128, count=2):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).eval()


def pieces(compiled):
    return [piece for part in compiled.executable.walk() for piece in part.weights]


def addresses(compiled, name):
    return {piece.data.ctypes.data for piece in pieces(compiled) if name in piece.sources}


def test_weights_have_their_names_in_the_state_dict(tmp_path):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 3), nn.Linear(3, 8), nn.Linear(8, 50))
    model[3].weight = model[0].weight
    program = sw.capture(model, (torch.tensor([1, 2]),))
    named = {name: x for name, x in program.weights.items() if "#" not in name}
    expected = {name: x.detach().numpy() for name, x in model.named_parameters()}
    np.testing.assert_equal(named, expected)

    sw.compile(program).save(tmp_path / "model.sw")
    assert named.keys() <= sw.load(tmp_path / "model.sw").portable.store.types.keys()


def test_generated_names_are_the_same_each_time():
    def model(x):
        return x @ (table[:40] * 2) + torch.tensor([1.0, 2.0] * 20)

    table, x = torch.randn(50, 40), torch.randn(3, 40)
    first, second = (sw.compile(model, (x,), weights="int8").portable.store for _ in range(2))
    assert first.types == second.types
    assert all("#" in name for name in first.types)


def test_no_name_holds_a_path():
    by_path = {"/home/someone/first": nn.Linear(20, 20), "/home/someone/other": nn.Linear(20, 20)}

    def model(x):
        return [layer(x) for layer in by_path.values()]

    x = torch.randn(2, 20)
    compiled = sw.compile(model, (x,))
    agrees(compiled, model, x)
    assert not any("someone" in name for name in compiled.portable.store.types)


def test_a_program_without_data_binds_to_another_state_dict():
    model, other, x = layers(), layers(), torch.randn(3, 128)
    program = sw.capture(model, (x,))
    generated = {name: data for name, data in program.weights.items() if "#" in name}
    empty = program.with_weights({})
    with pytest.raises(VerificationError, match="no weight named"):
        sw.compile(empty)
    store = generated | {name: x.numpy() for name, x in other.state_dict().items()}
    agrees(sw.compile(empty.with_weights(store)), other, x)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_builds_of_one_model_share_their_weights(weights):
    model, x = layers(256), torch.randn(20, 256)
    program = sw.capture(model, (x,))
    builds = [sw.compile(source, (x,), weights=weights) for source in (model, program, program)]
    large = [{x.data.ctypes.data for x in pieces(y) if x.data.size >= 256 * 256} for y in builds]
    assert len(large[0]) == 2
    assert large[0] == large[1] == large[2]


@pytest.mark.parametrize("position", [(0, 0), (77, 13)], ids=["sampled", "not sampled"])
def test_an_edit_between_builds_is_seen(position):
    model, x = layers(), torch.randn(20, 128)
    first, before = sw.compile(model, (x,)), model(x)
    model[1].weight.data[position] += 5
    second = sw.compile(model, (x,), check=False)
    assert_close(first(x), before)
    agrees(second, model, x)
    assert addresses(first, "0.weight") == addresses(second, "0.weight")
    assert addresses(first, "1.weight") != addresses(second, "1.weight")


def test_weights_live_as_long_as_the_last_build():
    model, x = layers(1024), torch.randn(20, 1024)
    first, second = (sw.compile(model, (x,)) for _ in range(2))
    held = [weakref.ref(piece.data) for piece in pieces(first) + pieces(second)]
    del first
    gc.collect()
    agrees(second, model, x)
    del second
    gc.collect()
    assert not any(reference() is not None for reference in held)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the huge pages.")
def test_a_huge_page_is_freed_with_the_last_part_on_it():
    def resident(start, size):
        with open("/proc/self/pagemap", "rb") as table:
            table.seek(start // mmap.PAGESIZE * 8)
            entries = np.frombuffer(table.read(size // mmap.PAGESIZE * 8), np.uint64)
        return np.count_nonzero(entries >> 63) * mmap.PAGESIZE

    parts = allocate_parts([5 * HUGE_PAGE // 2, 1000, 0, 3 * HUGE_PAGE])
    for i in range(len(parts)):
        parts[i][...] = 7
    start, view = parts[0].ctypes.data, parts[1][10:]
    assert resident(start, 6 * HUGE_PAGE) >= 5 * HUGE_PAGE
    del parts
    assert resident(start, 2 * HUGE_PAGE) == resident(start + 3 * HUGE_PAGE, 3 * HUGE_PAGE) == 0
    assert (view == 7).all()


def test_branches_share_their_weights():
    layer, x = nn.Linear(128, 128), torch.randn(20, 128)
    model = nn.ModuleDict({"layer": layer})
    model.forward = lambda x: torch.cond(x.sum() > 0, layer, lambda x: layer(x).sin(), (x,))
    compiled = sw.compile(model, (x,))
    assert sum("layer.weight" in piece.sources for piece in pieces(compiled)) == 2
    assert len(addresses(compiled, "layer.weight")) == 1
    for given in (x, -x):
        agrees(compiled, model, given)


def test_a_variant_shares_the_weights_of_its_original():
    def model(x, y):
        return layer(x.add_(1) + y)

    layer, x = nn.Linear(128, 128), torch.randn(20, 128)
    compiled = sw.compile(model, (x, x.clone()))
    with recording() as events:
        assert_close(compiled(*[x.clone()] * 2), model(*[x.clone()] * 2))
    (variant,) = (event for event in events if isinstance(event, Part))
    assert {x.data.ctypes.data for x in variant.weights} & {
        x.data.ctypes.data for x in pieces(compiled)
    }


@pytest.mark.skipif(sys.platform != "linux", reason="It needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_frees_a_build_leaves_the_parents_alone():
    model, x = layers(1024), torch.randn(20, 1024)
    program = sw.capture(model, (x,))
    builds, expected = [sw.compile(program)], model(x).detach().numpy()

    def child():
        builds[0] = sw.compile(program)
        np.testing.assert_allclose(builds.pop()(x.numpy()), expected, atol=1e-4)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    agrees(builds[0], model, x)


def test_builds_in_several_threads():
    x, originals = torch.randn(20, 128), [layers() for _ in range(2)] * 2
    programs = [sw.capture(model, (x,)) for model in originals]
    with ThreadPoolExecutor(4) as threads:
        for compiled, model in zip(threads.map(sw.compile, programs), originals):
            agrees(compiled, model, x)


@torch.no_grad()
def test_the_builds_of_an_accelerated_model_share_their_weights():
    model = models.build("causal/llama", num_hidden_layers=1, intermediate_size=512)
    model, ids = hf.accelerate(model, strict=True), models.tokens(2, 9)
    model(ids, use_cache=False, output_hidden_states=True)
    model.generate(ids, max_new_tokens=2)
    builds, name = model.forward.builds, "model.model.layers.0.mlp.down_proj.weight"
    assert len(builds) == 2
    assert len(set().union(*(addresses(build, name) for build in builds))) == 1
