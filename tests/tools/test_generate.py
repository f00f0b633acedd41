"""`stridewise generate`."""

import copy
import io
import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from tasks.writers import CONTEXT, eager, expected, exported

import stridewise as sw
from stridewise.cli import language_models, main
from stridewise.cli.pretrained import paragraph_texts
from stridewise.support import cache


def turns(*texts, roles=("user", "assistant", "user")):
    return [{"role": role, "content": text} for role, text in zip(roles, texts)]


def saved(folder, **defaults):
    model, words = copy.deepcopy(eager("llama"))
    model.generation_config.update(**defaults)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def test_a_file_streams_its_answer_and_its_rate_without_torch():
    script = "import sys; sys.modules.update(torch=None); import stridewise.cli.__main__"
    words = [sys.executable, "-Xutf8", "-c", script, "generate", exported("llama"), "-n", "5", "12"]

    printed = subprocess.run(words, capture_output=True, check=True)

    assert printed.stdout.decode() == expected("llama", turns("12"), max_new_tokens=5) + "\n"
    assert re.search(rb"6 tokens in.* 4 more at [\d.]+ tokens/s", printed.stderr)


def test_a_text_file_calibrates_paragraph_by_paragraph(tmp_path):
    (path := tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfa b\r\nc\r\n \r\nd\r\n\r\n")

    assert [*paragraph_texts(str(path))] == ["a b\nc", "d"]


def test_a_raw_prompt_from_standard_input_fills_the_context(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff" + "1" * (CONTEXT - 4)))

    assert main(["generate", exported("llama"), "-", "--raw", "--json", "--temperature", "0"]) == 0

    found = json.loads(capsys.readouterr().out)
    assert found["text"] == expected("llama", "1" * (CONTEXT - 4), max_new_tokens=4)
    assert found["new_tokens"] == 4 and found["tokens_per_second"] > 0


def test_with_no_prompt_it_holds_a_conversation(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("12\r\n\n34\n/new\n12\n"))

    assert main(["generate", exported("llama"), "-n", "4", "--system", "5"]) == 0

    system = turns("5", roles=["system"])
    first = expected("llama", system + turns("12"), max_new_tokens=4)
    second = expected("llama", system + turns("12", first, "34"), max_new_tokens=4)
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("defaults", [{}, {"do_sample": True, "typical_p": 0.5}])
def test_a_name_is_exported_or_else_falls_back(tmp_path, capsys, defaults):
    words = ["12", "-n", "5", "-q", "--temperature", "0", "--json", "--no-check"]

    assert main(["generate", saved(tmp_path, **defaults), *words]) == 0

    printed = capsys.readouterr()
    assert json.loads(printed.out)["text"] == expected("llama", turns("12"), max_new_tokens=5)
    assert ("with transformers instead" in printed.err) == bool(defaults)
    models = [entry.model for entry in cache.entries() if str(tmp_path) in (entry.model or "")]
    assert models == ([] if defaults else [f"generate {tmp_path} --no-check"])


def test_an_export_is_kept_until_what_it_was_made_from_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    folder, texts = saved(tmp_path / "model"), tmp_path / "texts.txt"
    export = mock.Mock(return_value=sw.load(exported("llama")))
    monkeypatch.setattr(language_models, "load", export)

    def exports(*flags):
        export.reset_mock()
        assert main(["generate", folder, "12", "-n", "5", *flags]) == 0
        assert capsys.readouterr().out == expected("llama", turns("12"), max_new_tokens=5) + "\n"
        return export.called

    assert exports() and not exports("--threads", "1")
    script = "import sys; from stridewise.cli import main; main(); "
    script += "sys.exit(bool(sys.modules.keys() & {'torch', 'stridewise.compiler.pipeline'}))"
    words = [sys.executable, "-c", script, "generate", folder, "12", "-n", "5"]
    assert subprocess.run(words, capture_output=True, check=True).stdout
    assert exports("--weights", "int8") and not exports("--weights", "int8")
    for content in "1", "2":
        texts.write_text(content)
        assert exports("--calibration", str(texts)) and not exports("--calibration", str(texts))

    weights = tmp_path / "model" / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert exports() and not exports()
    for kept in (tmp_path / "cache").glob("*/*.sw"):
        kept.write_bytes(kept.read_bytes()[:-99])
    assert exports() and not exports()
    (tmp_path / "model" / "adapter_config.json").write_text("{}")
    assert exports() and exports()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([""], "prompt is empty"),
        (["1" * CONTEXT], f"context is {CONTEXT}"),
        (["\udcff"], "not valid UTF-8"),
        (["a", "--weights", "int8"], "already compiled"),
        (["a", "--top-p", "2"], "from 0 to 1"),
        (["a", "--raw", "--system", "b"], "--system needs"),
        (["--json"], "needs a prompt"),
    ],
)
def test_mistakes_are_explained(capsys, words, message):
    assert main(["generate", exported("llama"), *words]) == 1
    assert message in capsys.readouterr().err


def test_other_files_and_bad_types_are_refused(tmp_path, capsys):
    sw.compile(torch.relu, (torch.ones(2),)).save(path := str(tmp_path / "relu.sw"))

    assert main(["generate", path, "a"]) == 1
    assert "holds no task" in capsys.readouterr().err
    assert main(["generate", saved(tmp_path), "a", "--weights", "int3"]) == 1
    assert "Choose from: float8_e4m3fn" in capsys.readouterr().err
