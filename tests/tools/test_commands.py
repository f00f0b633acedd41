"""`compile`, `run`, `bench`, `explain` and `verify`, on each kind of model and of mistake."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from oracle import assert_close

import stridewise as sw
from stridewise.cli import main, parse, tensor_files
from stridewise.frontend.ops import RULES

COMMANDS = ["compile", "run", "bench", "explain", "verify"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 64)

    def forward(self, x, ids):
        y = torch.sigmoid(self.linear(x + self.table(ids)))
        return {"y": y, "best": y.argmax(-1)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    model, x, ids = Net().requires_grad_(False), torch.randn(5, 64), torch.tensor([3, 1, 4, 1, 5])
    rows = {0: torch.export.Dim("rows", max=64)}
    exported = torch.export.export(
        model, (x[:3].clone(), ids[:3].clone()), dynamic_shapes=[rows] * 2
    )
    torch.export.save(exported, folder / "net.pt2")
    (folder / "net.mlir").write_text(str(sw.capture(exported)))
    sw.compile(exported).save(folder / "net.sw")
    np.savez(folder / "in.npz", x=x, ids=ids)
    np.save(folder / "x.npy", x)
    np.save(folder / "ids.npy", ids)
    torch.save(model(x, ids), folder / "expected.pt")
    return folder


@pytest.fixture
def stridewise(files, tmp_path, monkeypatch, capsys):
    """Runs a command line beside the files, and gives its exit code, its JSON and its errors."""
    for path in files.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)

    def run(line):
        code = main([*shlex.split(line), "--json", "--quiet"])
        printed = capsys.readouterr()
        return code, json.loads(printed.out), printed.err

    return run


def assert_right(path="out.npz"):
    found = {x.name: torch.from_numpy(x.array.copy()) for x in tensor_files.read([path])}
    expected = torch.load("expected.pt")
    names = ["output.0", "output.1"] if "output.0" in found else expected  # MLIR has no dicts.
    assert_close([found[name] for name in names], [*expected.values()])


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_the_help_can_be_typed(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])

    examples = re.findall(r"(?m)^  stridewise (.*)", capsys.readouterr().out)
    assert examples
    for example in examples:
        parse(shlex.split(example, comments=True))


@pytest.mark.parametrize("model", ["net.pt2", "net.mlir", "net.sw"])
def test_each_command_takes_each_kind_of_file(model, stridewise):
    code, compiled, _ = stridewise(f"compile {model} -o again.sw --source code.ll")
    assert code == 0 and compiled["inputs"]["x"]["shape"][1] == 64
    assert "define" in Path("code.ll").read_text()
    for name in (model, "again.sw"):
        assert stridewise(f"run {name} -i in.npz -o out.npz")[0] == 0
        assert_right()
    assert stridewise(f"bench {model} --batch 7 --seconds .01")[1]["inputs"]["x"] == [7, 64]
    code, page, _ = stridewise(f"explain {model} --batch 7 --seconds .01")
    assert code == 0 and "gemm" in Path("net.html").read_text()
    assert next(x for x in page["nodes"] if x["kind"] == "gemm")["writes"] == ["float32[7, 64]"]
    code, verified, _ = stridewise(f"verify {model} -i in.npz")
    assert code == 0 and verified["ok"] and len(verified["ops"]) >= 5


@pytest.mark.parametrize("model", ["net.pt2", "net.mlir", "net.sw"])
def test_a_size_out_of_range_is_an_error(model, stridewise):
    code, results, _ = stridewise(f"bench {model} --batch 65 --seconds .01")
    assert code == 1 and re.search(r"--batch 65 is outside .* \d\.\.64", results["error"])


def test_a_size_is_what_was_asked_for_or_says_that_it_is_not(stridewise):
    shapes = [{0: 2 * torch.export.Dim("pairs", max=8)}]
    sw.compile(lambda x: -x, (torch.ones(4, 3),), dynamic_shapes=shapes).save("pairs.sw")
    code, results, errors = stridewise("bench pairs.sw --batch 6 --length 5 --seconds .01")
    assert (code, *results["inputs"].values()) == (0, [6, 3])
    assert "--length has no effect" in errors
    assert "in steps of 2" in stridewise("bench pairs.sw --batch 7")[1]["error"]


def test_a_saved_model_runs_without_torch(stridewise):
    script = (
        "import sys; from stridewise.cli import main; sys.modules['torch'] = None; exit(main())"
    )
    words = ["run", "net.sw", "-i", "in.npz", "-o", "out.safetensors"]

    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)

    assert done.returncode == 0 and "y: float32[5, 64]" in done.stdout, done.stderr
    assert_right("out.safetensors")


def test_a_hugging_face_folder_is_saved_for_any_batch_and_length(stridewise):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).eval()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "fox", "runs"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    for part in (model, tokenizer):
        part.save_pretrained("bert")
    tokens = tokenizer(["a red fox runs", "fox"], padding=True, return_tensors="pt")
    np.savez("tokens.npz", **tokens)

    assert stridewise("compile bert")[0] == 0
    for line in ("bert.sw -i tokens.npz", "bert --text 'a red fox runs' --text fox"):
        assert stridewise(f"run {line} --select pooler_output -o y.npy")[0] == 0
        assert_close(torch.from_numpy(np.load("y.npy")), model(**tokens).pooler_output.detach())
    assert stridewise("verify bert --dynamic batch=1:8 --length 5")[1]["ok"]
    assert "input_ids[5]. The model takes" in stridewise("run bert -i ids.npy")[1]["error"]


def test_verify_exits_with_3_and_names_the_op(stridewise, monkeypatch):
    code, result, _ = stridewise("verify net.pt2 --weights float8_e4m3fn")
    assert (code, result["first"]["op"]) == (3, "embedding")
    monkeypatch.setitem(RULES, "sigmoid", RULES["tanh"])
    code, result, _ = stridewise("verify net.pt2")
    assert (code, result["first"]["op"]) == (3, "sigmoid")
    assert result["first"]["line"].startswith(__file__)


def test_options_reach_the_saved_model_and_stay(stridewise):
    plain = stridewise("compile net.pt2 -o plain.sw")[1]
    small = stridewise("compile net.sw -o small.sw --weights int8 --narrow safe --range ids=0:4")[1]

    assert small["weight_bytes"] < 0.4 * plain["weight_bytes"]
    for line in ("run small.sw", "run small.sw --no-fast-algorithms"):
        assert re.search("'ids'.*5", stridewise(f"{line} -i in.npz")[1]["error"])
    assert stridewise("explain small.sw --seconds 0")[1]["narrowing"]


def test_layers_are_calibrated_and_kept_wide(stridewise):
    line = "compile net.pt2 --weights int4 --no-check --keep-wide"
    found = stridewise(f"{line} 'tab*' --calibration in.npz --max-error 0.5")[1]
    assert 0 < found["calibration_error"] < 0.5
    assert {x["module"]: x["measured_on"] for x in found["layers"]} == {
        "table": None,
        "linear": "calibration",
    }
    assert "Did you mean 'linear'" in stridewise(f"{line} liner")[1]["error"]


def test_a_saved_model_that_is_compiled_again_keeps_its_compute(stridewise):
    stridewise("compile net.sw -o int8.sw --compute int8 --keep-wide table")
    stridewise("compile int8.sw -o again.sw --no-fast-algorithms")
    first, again = (sw.load(name).report for name in ("int8.sw", "again.sw"))

    assert " by " in str(again) and again.kernels == first.kernels
    assert again.wide == ("table",)
    assert "no effect" in stridewise("compile int8.sw -o x.sw --calibration in.npz")[1]["error"]


def test_made_up_inputs_keep_to_a_promised_range(stridewise):
    assert stridewise("verify net.mlir --range ids=3:4")[1]["ok"]


def test_a_fallback_is_profiled_but_not_saved(stridewise):
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x) + 1

    torch.export.save(torch.export.export(Inverse(), (torch.eye(3),)), "exported.bin")

    kernels = stridewise("bench exported.bin --profile --seconds .01")[1]["kernels"]
    assert sorted(x["name"].split("_")[-1] for x in kernels) == ["0", "inv"]
    code, printed, _ = stridewise("compile exported.bin")
    assert code == 1 and f"aten.linalg_inv at {__file__}" in printed["error"]


def test_inputs_go_by_name_or_position_in_any_format_and_exact_type(stridewise):
    x, ids = np.load("x.npy"), np.load("ids.npy")
    np.savez_compressed("unnamed.npz", np.asfortranarray(x, ">f8"), ids.astype(np.uint8))
    safetensors.torch.save_file({"ids": torch.from_numpy(ids).bfloat16()}, "a=b.bin")

    for inputs in ("x.npy -i ids.npy", "ids=ids.npy -i x.npy", "unnamed.npz", "a=b.bin -i x.npy"):
        assert stridewise(f"run net.sw -i {inputs} -o out.npz")[::2] == (0, "")
        assert_right()
    np.save("fine.npy", x.astype(np.float64) + 1e-12)
    assert "warning: 'x' is rounded" in stridewise("run net.sw -i fine.npy -i ids.npy")[2]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_written_exactly(dtype, tmp_path):
    array = np.array([[0.5, -3], [0, 1.5]]).astype(getattr(ml_dtypes, dtype)).T
    for name in ("a.safetensors", "a.npz"):
        tensor_files.write(str(tmp_path / name), {"file": array})
        assert tensor_files.read([str(tmp_path / name)])[0].array.tolist() == array.tolist()
    assert (
        safetensors.torch.load_file(tmp_path / "a.safetensors")["file"].tolist() == array.tolist()
    )


MISTAKES = {
    "run missing.sw": "missing.sw: No such file",
    "run ./missing": "No such file",
    "run x.npy": "x.npy is not a model",
    "run expected.pt": "expected.pt is not a model.*torch.export.save",
    "run model.py": "model.py is not a model",
    "run cut.pt2": "not a whole file from torch.export.save",
    "compile net.sw -o a.mlir": "would not be",
    "compile net.mlir --batch 2": "keeps the sizes",
    "run cut.sw": "truncated",
    "run cut.mlir": "cut.mlir: .*line",
    "run .": "Cannot load the checkpoint",
    "run net.sw": "no input for x, ids. Add --input x=FILE",
    "run net.sw -i gone.npy": "gone.npy: No such file",
    "run net.sw -i in.npz -i x.npy": "one input too many",
    "run net.sw -i in.npz -i x=x.npy": "'x' is given twice",
    "run net.sw -i z=x.npy -i ids.npy": "'z', which is not an input. The model takes x, ids",
    "run net.sw -i x=in.npz": "holds 2 arrays",
    "run net.sw -i x.npy -i x.npy": "'ids' as float32, with values that int64 cannot hold",
    "run net.sw -i ids.npy -i ids.npy": r"'x' has shape \[5\]",
    "run net.sw -i x.npy -i large.npy": "found 10",
    "run net.sw -i cut.npy": "cut.npy cannot be read",
    "run net.sw -i cut.npz": "cut.npz is not a whole",
    "run net.sw -i objects.npy": "objects.npy cannot be read",
    "run net.sw -i expected.pt": "torch.save",
    "run net.sw -i in.npz -o out.npy": "one array, and the model returns y, best",
    "run net.sw -i in.npz -o out.txt": "must end in",
    "run net.sw -i in.npz -o in.npz": "one of this command's inputs",
    "run net.sw -i in.npz --select z": "no result 'z'. There are y, best",
    "compile net.sw": "one of this command's inputs",
    "compile net.sw -o a.sw --source a.sw": "the same file",
    "compile net.mlir -o no/such.sw": "no folder no",
    "compile net.mlir --target cpu:z80": "z80",
    "compile net.mlir --weights int3": "int3",
    "compile net.mlir --range z=0:1": "'z'",
    "compile net.mlir --dynamic batch": "for Hugging Face models",
    "bench net.sw -i in.npz --batch 2": "Given inputs have their own",
    "explain net.sw -o .": "it is a folder",
}


@pytest.mark.parametrize(("line", "message"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_a_message_and_leaves_no_file(line, message, stridewise):
    for name in ("net.sw", "net.mlir", "net.pt2", "x.npy", "in.npz"):
        Path(name).with_stem("cut").write_bytes(Path(name).read_bytes()[:600])
    Path("model.py").write_text("import torch.nn.functional  # A module.")
    np.save("large.npy", np.full(5, 10))
    np.save("objects.npy", np.array([{}]))
    before = {path: path.read_bytes() for path in Path().iterdir()}

    code, printed, errors = stridewise(line)

    assert code == 1 and re.search(message, printed["error"])
    assert errors == f"stridewise {line.split()[0]}: error: {printed['error']}\n"
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "option",
    [
        *("--threads=0", "--batch=1.5", "--seconds=nan", "--range=x=2:1", "--narrow=ints=safe"),
        *("--dynamic=depth", "--dynamic=batch=4:4", "--bogus"),
    ],
)
def test_a_malformed_option_exits_with_2(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "net.sw", option, "--json"])

    printed = capsys.readouterr()
    assert printed.err.startswith("usage: stridewise bench")
    assert option.split("=")[0] in json.loads(printed.out)["error"]


def test_long_work_shows_its_stages_on_standard_error(files, monkeypatch, capsys):
    monkeypatch.setattr("stridewise.cli.progress._LONG_SECONDS", 0)

    assert main(["bench", str(files / "net.mlir"), "--seconds", ".2"]) == 0

    printed = capsys.readouterr()
    assert "measuring" in printed.err and "ms a call" in printed.out
