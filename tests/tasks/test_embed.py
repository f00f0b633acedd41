"""The `embed` task and its command, against `SentenceTransformer.encode`."""

import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import stridewise as sw
from stridewise import hf
from stridewise.cli import main
from stridewise.hf.exporters.sentence_model import preprocessing, read_sentence_model
from stridewise.hf.exporters.source import Source
from stridewise.saving import container
from stridewise.tasks import embed
from stridewise.tasks.preprocessor import Preprocessor
from tasks import sentence_models
from tasks.sentence_models import WIDTH, texts


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-4, strict=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sentence_models.everything(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embed")
    model.save(str(folder / "model"), create_model_card=False)
    file = str(folder / "model.sw")
    assert main(["compile", str(folder / "model"), "--task", "embed", "-o", file, "-q"]) == 0
    return file


@pytest.fixture(scope="module")
def embedder(path):
    return sw.load(path, threads=2)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"prompt_name": "query"},
        {"prompt": "where is the station about "},
        {"prompt": ""},
        {"truncate_dim": 12},
        {"truncate_dim": 3, "normalize_embeddings": True},
    ],
    ids=str,
)
def test_the_vectors_are_those_of_encode(model, embedder, how):
    corpus = [*texts(200), "", " ", "fox " * 20_000]
    assert_near(embedder.embed(corpus, **how), model.encode(corpus, **how))


def test_a_vector_does_not_depend_on_its_neighbours(embedder, monkeypatch):
    corpus = texts(150)
    together = embedder.embed(corpus)
    others = [" ".join("fox" for _ in x.split()) for x in corpus[10:]]  # Of the same lengths.
    np.testing.assert_array_equal(embedder.embed(corpus[:10] + others)[:10], together[:10])
    assert_near(np.stack([embedder.embed(x) for x in corpus]), together)
    monkeypatch.setattr(embed, "_CHUNK_TEXTS", 37)
    assert_near(embedder.embed(corpus[::-1]), together[::-1])


def test_the_forms_that_texts_take(model, embedder):
    corpus = texts(5)
    assert_near(embedder.embed(corpus[0]), model.encode(corpus[0]))
    for given in (iter(corpus), tuple(corpus), np.array(corpus)):
        assert_near(embedder.embed(given), model.encode(corpus))
    assert_near(embedder.embed([]), np.empty((0, embedder.dimension), np.float32))
    assert embedder.dimension == model.get_embedding_dimension()


@pytest.mark.parametrize(
    ("given", "how", "message"),
    [
        (None, {}, "not a NoneType"),
        (b"fox", {}, "not a bytes"),
        ({"fox": 1}, {}, "not a dict"),
        ({"fox"}, {}, "in an order, not a set"),
        (np.array([["fox"]]), {}, "not a ndarray"),
        (["fox", float("nan")], {}, "Text 1 must be a string, not float"),
        ([["fox", "dog"]], {}, "Text 0 must be a string, not list"),
        (["fox\ud800"], {}, "lone surrogate at position 3"),
        ("fox", {"prompt_name": "answer"}, "no prompt 'answer'.*'query'"),
        ("fox", {"prompt_name": "query", "prompt": "a"}, "not both"),
        ("fox", {"prompt": 3}, "prompt must be a string"),
        ("fox", {"truncate_dim": 13}, "from 1 to 12, not 13"),
        ("fox", {"truncate_dim": 2.0}, "must be an int"),
        ("fox", {"normalize_embeddings": "no"}, "must be a bool"),
    ],
)
def test_bad_arguments_are_named(embedder, given, how, message):
    with pytest.raises(sw.InputError, match=message):
        embedder.embed(given, **how)


def test_threads_share_a_task(model, embedder):
    jobs = [(texts(60, seed), "the " * seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda job: embedder.embed(job[0], prompt=job[1]), jobs)]
    for vectors, (corpus, prompt) in zip(found, jobs):
        assert_near(vectors, model.encode(corpus, prompt=prompt))


def test_a_pickle_needs_no_file_no_torch_and_no_transformers(model, path, tmp_path):
    content = pickle.dumps(sw.load(copied := shutil.copy(path, tmp_path), threads=1))
    script = f"""
import os, pickle, sys
sys.modules.update(torch=None, transformers=None, sentence_transformers=None)
import stridewise as sw
loaded = sw.load({copied!r})
os.remove({copied!r})
tasks = loaded, pickle.load(sys.stdin.buffer)
assert tasks[1].threads == 1 and "stridewise.compiler.pipeline" not in sys.modules
pickle.dump([x.embed({texts(9)!r}) for x in tasks], sys.stdout.buffer)
"""
    found = pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=content))
    assert_near(np.stack(found), np.stack([model.encode(texts(9))] * 2))


def test_a_corpus_on_dask(model, path):
    import dask
    from distributed import Client, LocalCluster

    corpus = texts(400)
    # Its HTTP server listens on every interface unless it is given an address.
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(2, threads_per_worker=2, processes=True, **local) as cluster,
        Client(cluster) as client,
    ):
        shared = client.scatter(sw.load(path, threads=1), broadcast=True, hash=False)

        def work(task, part):
            return task.embed(part), os.getpid(), "torch" in sys.modules

        parts = [dask.delayed(work)(shared, corpus[i : i + 25]) for i in range(0, 400, 25)]
        vectors, workers, has_torch = zip(*dask.compute(*parts))
    assert_near(np.concatenate(vectors), model.encode(corpus))
    assert os.getpid() not in workers and not any(has_torch)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A plain causal model whose tokenizer adds no token, and truncates on the left."""
    network = sentence_models.network(transformers.LlamaForCausalLM, num_key_value_heads=1)
    tokenizer = sentence_models.tokenizer(frames=False, truncation_side="left")
    folder = tmp_path_factory.mktemp("llama")
    config = network.config.to_dict()
    task = hf.export(network, folder / "model.sw", task="embed", tokenizer=tokenizer)
    assert network.training and network.config.to_dict() == config
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return task, SentenceTransformer(str(folder), device="cpu")


def test_a_plain_model_gets_what_sentence_transformers_give_it(decoder):
    task, model = decoder
    for corpus in (texts(80), ["fox"], ["the fox"]):
        assert_near(task.embed(corpus), model.encode(corpus))
    assert task.report["forward"].error < 1e-5
    with pytest.raises(sw.InputError, match="Text 1, counting from 0, has no tokens"):
        task.embed(["fox", ""])


def test_a_checkpoint_may_lack_the_pooler_which_no_vector_depends_on(tmp_path):
    sentence_models.network(transformers.BertForMaskedLM).save_pretrained(tmp_path)
    sentence_models.tokenizer(frames=True).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="lacks 'pooler"):
        model = read_sentence_model(Source(tmp_path))
    assert_near(model.encode(texts(3)), SentenceTransformer(str(tmp_path)).encode(texts(3)))


@pytest.mark.parametrize(
    "content",
    ["{{ x.content | trim }}", "{% for part in x.content %}{{ part.text }}{% endfor %}"],
)
def test_a_chat_template_frames_each_text(content, tmp_path):
    template = "{% for x in messages %}[CLS] {{ x.role }} : " + content + " . [SEP] {% endfor %}"
    folder = sentence_models.bert_folder(tmp_path)
    sentence_models.tokenizer(frames=True, chat_template=template).save_pretrained(folder)
    model = SentenceTransformer(folder, device="cpu")
    preprocessor = Preprocessor(*preprocessing(model))
    for text, prompt in itertools.product(["", *texts(20)], ("", "find a fox")):
        expected = model.preprocess([text], prompt=prompt)
        assert expected["modality"] == "message"
        assert preprocessor.tokens([text], prompt) == expected["input_ids"].tolist()


def test_rounding_is_calibrated_on_texts(model, tmp_path):
    model.train()
    task = hf.export(
        model,
        tmp_path / "int8.sw",
        task="embed",
        weights="int8",
        calibration=iter(texts(8)),
        keep_wide="2.*",
    )
    assert all(x.training for x in model.modules())
    report = task.report["forward"]
    assert "calibration" in {x.measured_on for x in report.layers}
    assert report.wide == ("2.linear",) and 1e-5 < report.error < 0.1
    np.testing.assert_allclose(task.embed(texts(20, 1)), model.encode(texts(20, 1)), atol=0.05)


class Branching(torch.nn.Module):
    def forward(self, features):
        if features["sentence_embedding"].sum() > 0:
            features["sentence_embedding"] = -features["sentence_embedding"]
        return features


class ReadsTheModality(torch.nn.Module):
    def forward(self, features):
        return {"sentence_embedding": features["sentence_embedding"] + ("modality" in features)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda first, pool: [first, pool, Branching()], r"module 2 \(Branching\) cannot be"),
        (lambda first, pool: [first, pool, ReadsTheModality()], "disagrees with SentenceTransf"),
        (lambda first, pool: [first], "lack a Pooling"),
        (
            lambda first, pool: [modules.Router.for_query_document([first, pool], [first, pool])],
            r"module 0 \(Router\) cannot be",
        ),
    ],
)
def test_what_cannot_be_reproduced_is_refused(model, build, message, tmp_path):
    other = SentenceTransformer(modules=build(model[0], modules.Pooling(WIDTH)), device="cpu")
    with pytest.raises(sw.Error, match=message):
        hf.export(other, tmp_path / "model.sw", task="embed")
    assert not [*tmp_path.iterdir()]


def test_bad_exports_are_refused_before_compiling(model, tmp_path):
    def refuses(message, given=model, file="model.sw", **options):
        with pytest.raises(sw.Error, match=message):
            hf.export(given, tmp_path / file, **{"task": "embed", **options})

    refuses("task must be one of", task="embedding")
    refuses("Unknown options", pooling="mean")
    refuses("Cannot write", file="missing/model.sw")
    refuses("not int", given=3)
    refuses("not a Linear", given=torch.nn.Linear(2, 2))
    refuses("has no tokenizer", given=sentence_models.network(transformers.BertModel))
    refuses("its own tokenizer", tokenizer=model.tokenizer)
    refuses("list of texts, not a str", weights="int8", calibration="fox")
    refuses("Item 0 of calibration", weights="int8", calibration=[(torch.ones(1),)])
    refuses("Cannot load", given=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(name="novel"), "uses 'novel'.*Upgrade"),
        (lambda x: x.update(novel=1), "uses 'novel'.*Upgrade"),
        (lambda x: x["settings"].update(novel=1), "uses 'novel'.*Upgrade"),
        (lambda x: x["assets"].update(novel=[0, 0]), "uses 'novel'.*Upgrade"),
        (lambda x: x["settings"].pop("prompts"), "does not follow the format.*prompts"),
        (lambda x: x["assets"].update(tokenizer=[0, 1 << 40]), "does not follow the format"),
        (lambda x: x["assets"].update(tokenizer=[0, 8]), "tokenizers .* cannot read it"),
    ],
)
def test_a_task_section_is_validated(path, change, message, tmp_path):
    old, manifest, cache = container.read(np.fromfile(path, np.uint8), "")
    (data := container.Data()).add(old)
    change(manifest["task"])
    with (tmp_path / "model.sw").open("wb") as file:
        container.write(file, data, manifest, cache)
    with pytest.raises(sw.Error, match=message):
        sw.load(tmp_path / "model.sw")


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(sw.Error, match=r"stridewise\[text\]"):
        sw.load(path)


def test_a_file_of_another_kind(path, embedder, tmp_path, capsys):
    with pytest.raises(sw.InputError, match="task is 'embed', which has no 'chat'"):
        embedder.chat([])
    assert not hasattr(embedder, "chat")
    assert main(["run", path]) == 1
    assert "Use `stridewise embed`" in capsys.readouterr().err
    embedder.module.save(plain := str(tmp_path / "plain.sw"))
    assert main(["embed", plain, "-", "-o", str(tmp_path / "out.npy")]) == 1
    assert "holds no task" in capsys.readouterr().err


LINES = ["the café", "", "fox\x0cdog\u2028a", "  where is\tthe station "]


@pytest.mark.parametrize(
    ("content", "flags", "lines"),
    [
        ("\n".join(LINES).encode(), [], LINES),
        (("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"), [], LINES),
        ("\r".join(LINES).encode("utf-16"), ["--encoding", "utf-16"], LINES),
        ("\ufeff\n\ufeffa".encode("utf-16-le"), ["--encoding", "utf-16-le"], ["", "a"]),
        (b"\xef\xbb\xbf", [], []),
        (b"\n\n", [], ["", ""]),
        (b"", [], []),
    ],
)
@pytest.mark.parametrize("source", ["in.txt", "-"])
def test_the_command_gives_a_row_for_each_line(
    path, embedder, content, flags, lines, source, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embed, "_CHUNK_TEXTS", 3)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    (tmp_path / "in.txt").write_bytes(content)
    flags = [*flags, "--prompt-name", "query", "--truncate-dim", "4", "--normalize", "--json"]
    assert main(["embed", path, source, "-o", "out.npy", *flags]) == 0
    how = {"prompt_name": "query", "truncate_dim": 4, "normalize_embeddings": True}
    assert_near(np.load("out.npy"), embedder.embed(lines, **how))
    printed = capsys.readouterr()
    assert json.loads(printed.out)["shape"] == [len(lines), 4]
    assert (f"Blank lines have rows too: {lines.count('')} of" in printed.err) == ("" in lines)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"fox\n" * 9 + "café".encode("cp1252"), [], "not UTF-8 text: line 10 has the byte 0xe9"),
        ("fox".encode("utf-16-le"), [], "line 1 has the byte 0x00"),
        ("fox".encode("utf-16")[:-1], ["--encoding", "utf-16"], "not utf-16 text"),
        (b"fox", ["--encoding", "zip"], "not an encoding"),
        (b"fox", ["--prompt-name", "answer"], "no prompt 'answer'"),
    ],
)
def test_a_failure_keeps_the_old_output(
    path, content, flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embed, "_CHUNK_TEXTS", 3)
    (tmp_path / "in.txt").write_bytes(content)
    (tmp_path / "out.npy").write_bytes(b"old")
    assert main(["embed", path, "in.txt", "-o", "out.npy", *flags]) == 1
    assert message in capsys.readouterr().err
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {
        "in.txt": content,
        "out.npy": b"old",
    }


def test_the_command_runs_in_constant_memory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embed, "_CHUNK_TEXTS", 100)
    peaks = []
    for count in (200, 200, 20_000):  # The first run imports modules.
        (tmp_path / "in.txt").write_text("the fox\n" * count)
        tracemalloc.start()
        assert main(["embed", path, "in.txt", "-o", "out.npy", "--threads", "1"]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    vectors = np.load("out.npy")
    assert len(vectors) == 20_000 and (vectors == vectors[0]).all()
    assert peaks[2] - peaks[1] < vectors.nbytes / 4


def test_the_command_takes_a_folder(path, tmp_path) -> None:
    (lines := tmp_path / "in.txt").write_text("a b\nc\n")
    words = [path.removesuffix(".sw"), str(lines), "-o", str(tmp_path / "out.npy"), "--no-check"]
    assert main(["embed", *words]) == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), sw.load(path).embed(["a b", "c"]))
