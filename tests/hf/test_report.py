"""`hf.report` says what was built, what ran in PyTorch, and why the model compiled again."""

import pytest
import torch

import stridewise as sw
from hf.test_forward import Tiny, ids
from stridewise import hf


@torch.no_grad()
def test_each_reason_to_compile_again_is_named():
    model = hf.accelerate(Tiny(), strict=True, check=False)
    assert str(hf.report(model)) == "No builds.\nPyTorch has run no call."

    def reason(*args):
        model(*args)
        return hf.report(model).recompiled_because

    assert reason(ids(2, 5), "by size") is None
    (build,) = hf.report(model).builds
    assert (build.model, build.entry, [*build.inputs]) == ("Tiny", "forward", ["ids"])
    assert build.report == model.forward.builds[0].report
    assert "the sizes were new" in reason(ids(2, 1), "by size")
    assert "other arguments, types or flags: ids=torch.int32" in reason(ids(2, 5).int())
    model.head.bias += 1
    assert reason(ids(2, 5)) == "model.head.bias changed."
    model.table.padding_idx = 1
    assert reason(ids(2, 5)) == "model.table.padding_idx changed."
    assert len(hf.report(model).builds) == 1
    assert "times, last because model.table.padding_idx" in str(hf.report(model))


def test_calls_in_pytorch_are_counted_by_reason():
    holder = hf.accelerate(torch.nn.ModuleDict({"inner": Tiny()}))
    with pytest.warns(UserWarning, match="PyTorch will run"):
        holder["inner"](ids(2, 5), object())
        for _ in range(2):
            holder["inner"].train()(ids(2, 5))
    opaque, training = (report := hf.report(holder)).in_pytorch
    assert (opaque.model, opaque.calls, opaque.reason) == (
        "Tiny (inner)",
        1,
        "it was given a object.",
    )
    assert training.calls == 2 and "training mode" in training.reason
    assert training.reason in str(report) and report.compiles == 0


def test_a_model_that_is_not_accelerated_has_no_report():
    with pytest.raises(sw.InputError, match="not accelerated"):
        hf.report(Tiny())
