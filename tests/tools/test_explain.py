"""The data behind `explain`, and its page in a real browser."""

import gc
import html
import itertools
import json
import re
import shutil
import subprocess
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw

HOSTILE = '</script><!--<img src=x onerror="document.title=1">$data &amp; \u2028é'
MARKUP = "<img id=planted>"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.heads = torch.nn.ModuleDict({MARKUP: torch.nn.Linear(16, 16)})

    def forward(self, images):
        (x,) = images.values()
        skip = F.relu(self.first(x))  # </code><b id="planted">
        x = self.second(F.max_pool2d(skip, 3, 1, 1)) + skip
        return self.heads[MARKUP](torch.linalg.inv(x.mean((2, 3)) + 9 * torch.eye(16)))


def explained(**options):
    with pytest.warns(UserWarning, match="linalg_inv"):
        return sw.explain(Net(), ({HOSTILE: torch.randn(16, 16, 5, 7)},), name=HOSTILE, **options)


@pytest.fixture
def explanation(_kept=[]):  # noqa: B006
    if not _kept:
        _kept.append(explained(seconds=0.02, fast_algorithms=False, target="cpu"))
    return _kept[0]


def with_ops(data, *ops):
    return next(x for x in data["nodes"] if [o["op"] for o in x["origins"]] == [*ops])


def test_the_graph_follows_the_model_through_a_fallback(explanation):
    data = explanation.data
    nodes, first = data["nodes"], with_ops(data, "conv2d", "relu")
    second, pool = with_ops(data, "conv2d", "add"), with_ops(data, "max_pool2d")

    def sources(node):
        return [nodes[x["node"]] for x in node["reads"] if not x["is_weight"]]

    assert sources(first) == [nodes[0]] and nodes[0]["kind"] == "input"
    assert sorted(map(id, sources(second))) == sorted(map(id, (first, pool)))
    (fallback,) = sources(nodes[-1])
    assert fallback["kind"] == "fallback" and "mean" in json.dumps(sources(fallback))
    assert all(node["seconds"] > 0 for node in nodes[1:])
    assert json.loads(json.dumps(data, allow_nan=False)) == data


def test_a_kernel_has_its_lines_chains_vectors_and_code(explanation):
    node = with_ops(explanation.data, "conv2d", "relu")
    function = explanation.data["functions"][node["name"]]
    result, *operands = function["operands"]

    assert node["origins"][0]["source"].startswith("skip = F.relu(self.first(x))")
    assert [x["module"] for x in node["origins"]] == ["first", ""]
    assert node["flops"] == pytest.approx(2 * 16 * 35 * 16 * 16 * 9, rel=0.01)
    assert ["Pad", "Pad"] in [[x["transform"] for x in chain["steps"]] for chain in node["chains"]]
    assert sorted(len(x["addresses"][0]["checks"]) for x in operands) == [0, 0, 2]
    assert result["addresses"][0]["vector_length"] == 16
    (lanes,) = {re.search(r"(\d+)-lane store", x["move"])[1] for x in result["moves"]}
    assert f"store <{lanes} x float>" in function["code"]
    assert any(x["packings"] for x in operands)


def test_tensors_that_live_together_lie_apart(explanation):
    blocks = explanation.data["memory"]

    assert [x["bytes"] for x in blocks[:3]] == [16 * 16 * 35 * 4] * 3
    assert max(x["offset"] + x["bytes"] for x in blocks) <= explanation.data["arena_bytes"]
    for a, b in itertools.combinations(blocks, 2):
        if a["first"] <= b["last"] and b["first"] <= a["last"]:
            assert max(a["offset"], b["offset"]) >= min(x["offset"] + x["bytes"] for x in (a, b))


def test_only_the_branch_that_runs_is_timed_and_writes_are_undone():
    def model(x, total):
        total.add_(1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    total, rows = torch.zeros(3), [{0: torch.export.Dim("n")}, None]
    data = sw.explain(model, (-torch.ones(9, 4), total), dynamic_shapes=rows, seconds=0.01).data

    assert "seconds" in with_ops(data, "cos") and "seconds" not in with_ops(data, "sin")
    assert with_ops(data, "cos")["writes"] == ["float32[9, 4]"]
    assert not total.any()


@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "webgpu", "cuda:sm_90", "tosa"])
def test_other_targets_show_their_code(target):
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Softmax(-1))
    x = torch.randn(8, 32)
    data = sw.explain(model, (x,), target=target, seconds=0.01 * (":" in target)).data
    compiled = sw.compile(model, (x,), target=target)

    assert [x["name"] for x in data["nodes"][1:]] == [x.name for x in compiled.report.kernels]
    assert [x["reads"][0]["node"] for x in data["nodes"][1:3]] == [0, 1]
    assert data["source"] or all(x["code"] for x in data["functions"].values())
    assert data["seconds"] or data["not_measured"]


@pytest.mark.parametrize("target", ["webgpu", "tosa"])
def test_narrowing_keeps_the_graph_whole(target):
    def model(i, x):
        return x * (i * 3 + 1)

    args = torch.arange(5), torch.randn(5)
    data = sw.explain(model, args, target=target, ranges={"i": (0, 9)}, seconds=0).data
    reads = [x for node in data["nodes"] for x in node["reads"] if not x["is_weight"]]

    assert {0, 1} <= {x["node"] for x in reads} and all(x["node"] is not None for x in reads)
    assert ("add", "proved", "1 to 28") in [
        (x["op"], x["action"], x["range"]) for x in data["narrowing"]
    ]
    assert data["source"] or all(node["name"] in data["functions"] for node in data["nodes"][2:])


def test_neither_a_compile_nor_an_explanation_keeps_the_weights():
    model, x = torch.nn.Linear(64, 64), torch.randn(2, 64)
    program = sw.capture(model, (x,))
    weights = [weakref.ref(x) for x in program.weights.values() if x.ndim]
    kept = sw.explain(program, (x,), seconds=0), sw.compile(program)

    del program
    gc.collect()

    assert kept and weights and not any(weight() is not None for weight in weights)


def test_the_page_in_chromium(explanation, tool, tmp_path):
    explanation.save(tmp_path / "timed.html")
    hashed = sw.explain(lambda i: i * i % 7, (torch.arange(5),), target="webgpu", seconds=0)
    hashed.save(tmp_path / "untimed.html")
    shutil.copy(Path(__file__).with_name("visitor.html"), tmp_path)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--virtual-time-budget=20000", "--enable-logging=stderr", "--dump-dom"]
    command = [tool("chromium"), *flags, (tmp_path / "visitor.html").as_uri()]

    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)

    assert "CONSOLE" not in done.stderr  # No exception, and nothing that the page's policy blocked.
    timed, untimed = json.loads(html.unescape(re.search(r"<output>(.*?)<", done.stdout, re.S)[1]))
    nodes = explanation.data["nodes"]
    assert timed["title"] == HOSTILE and timed["planted"] == 0
    assert repr(HOSTILE) in timed["rows"][0]
    assert len(timed["rows"]) == len(nodes)
    assert timed["marks"] == [len(nodes) - 1, len(nodes) - 2, len(explanation.data["memory"])]
    for node, text in zip(nodes, timed["inspected"], strict=True):
        code = explanation.data["functions"].get(node["name"], {}).get("assembly", "")
        wanted = [
            node["name"],
            *(x["module"] for x in node["origins"]),
            node.get("schedule", ""),
            code,
            *node["writes"],
        ]
        assert all(x in text for x in (*wanted, *(x["source"] for x in node["origins"])))
    assert "float>" in timed["other_code"]
    assert len(timed["modules"]) == len({x["module"] for node in nodes for x in node["origins"]})
    assert ["conv2d" in row for row in timed["filtered"]] == [True, True]
    assert timed["slowest"] == max(range(len(nodes)), key=lambda i: nodes[i].get("seconds", 0))
    assert "linalg_inv" in timed["fallbacks"] and "Nothing" in timed["narrowing"]
    assert "emulated" in untimed["narrowing"] and "Nothing" in untimed["fallbacks"]
    for page in (timed, untimed):
        assert not re.search("NaN|undefined|Infinity|null|object Object", page["drawn"])


@pytest.mark.parametrize(
    ("target", "multiply"),
    [("cpu:haswell", "vfmadd"), ("cpu:neoverse-n1", "fmla"), ("cuda", "fma")],
)
def test_the_longest_inner_loop_of_a_product_multiplies(target, multiply):
    data = sw.explain(
        torch.nn.Linear(768, 768), (torch.randn(2048, 768),), target=target, seconds=0
    ).data
    function = data["functions"][data["nodes"][1]["name"]]
    loop, lines = function["inner_loops"][0], function["assembly"].split("\n")
    body = lines[loop["first"] : loop["last"] + 1]

    assert body[0].rstrip(":") in body[-1]
    name, count = next(iter(loop["instructions"].items()))
    assert name.startswith(multiply) and count == sum(f" {name} " in line for line in body) >= 8
