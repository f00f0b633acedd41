"""`.pt2` files: damaged ones, ones whose classes the command has not seen, and the check."""

import collections
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from oracle import assert_close
from torch import nn
from torch.utils import _pytree as pytree

from stridewise.cli import main
from stridewise.frontend.ops import RULES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch) -> None:
    monkeypatch.chdir(tmp_path)


def export(name: str, model: nn.Module, *args, **kwargs) -> None:
    torch.export.save(torch.export.export(model.eval(), args, kwargs), name)


def test_damage_is_refused_or_harmless(capsys) -> None:
    model, x = nn.Linear(32, 8), torch.randn(2, 32)
    export("m.pt2", model, x)
    np.save("x.npy", x)
    whole = Path("m.pt2").read_bytes()
    weight = whole.index(model.weight.detach().numpy().tobytes())
    for at in (weight + 3, *range(5, len(whole), len(whole) // 25)):
        Path("m.pt2").write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        code = main(["run", "m.pt2", "-i", "x.npy", "-o", "y.npy", "--quiet"])
        errors = capsys.readouterr().err
        assert ("fails its checksum" in errors) >= (at == weight + 3)
        if code:
            assert code == 1 and "m.pt2 is" in errors
        else:
            assert_close(torch.from_numpy(np.load("y.npy")), model(x))


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


Halves = collections.namedtuple("Halves", "left right")
torch.export.register_dataclass(Pair, serialized_type_name="exports.Pair")
pytree._register_namedtuple(Halves, serialized_type_name="exports.Halves")


class Classy(nn.Module):
    def forward(self, input_ids):
        return {"pair": Pair(input_ids - 1, input_ids + 1), "halves": Halves(*input_ids)}


def test_classes_and_ops_that_a_new_process_lacks() -> None:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 2, "vocab_size": 50}
    config = transformers.MixtralConfig(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(50, (2, 7))
    export("experts.pt2", model, input_ids=ids, use_cache=False)
    export("classy.pt2", Classy(), input_ids=ids)
    np.save("ids.npy", ids)
    script = """
from stridewise.cli import main
assert not main("run experts.pt2 -i ids.npy -o experts.npz".split())
assert not main("run classy.pt2 -i ids.npy -o classy.npz".split())
assert not main("verify classy.pt2 -i ids.npy".split())
"""
    subprocess.run([sys.executable, "-c", script], check=True)

    assert_close(torch.from_numpy(np.load("experts.npz")["logits"]), model(ids).logits)
    expected = {"pair.low": ids - 1, "pair.high": ids + 1, "halves.left": ids[0]}
    found = np.load("classy.npz")
    assert all(found[name].tolist() == x.tolist() for name, x in expected.items())


def test_a_build_is_checked_unless_that_is_turned_off(monkeypatch, capsys) -> None:
    def compiled(*words: str) -> dict:
        main(["compile", "m.pt2", "--json", "--quiet", *words])
        return json.loads(capsys.readouterr().out)

    export("m.pt2", nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.randn(2, 64))
    with monkeypatch.context() as patch:
        patch.setitem(RULES, "tanh", RULES["sin"])
        assert "tanh" in (message := compiled()["error"]) and "--no-check" in message
        assert not Path("m.sw").exists()
        assert "turned off" in compiled("--no-check")["unchecked"]
    assert compiled()["error_against_eager"] < 1e-5
    assert 1e-4 < compiled("--weights", "int8")["error_against_eager"] < 0.1
