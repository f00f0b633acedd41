"""`accelerate` makes `forward` run compiled, at every size, and leaves the rest to PyTorch."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from models.architectures import ARCHITECTURES
from models.test_transformers import tensors
from oracle import assert_close
from sentence_transformers import SentenceTransformer
from torch.export import Dim

import stridewise as sw
from stridewise import hf
from stridewise.hf.image_sizes import images_of_any_size

TEXTS = ["a", "b c d e f a b", "c a", "f e d c b a f e d c b a", ""]


class Tiny(transformers.PreTrainedModel):
    """Compiles in a moment."""

    def __init__(self) -> None:
        super().__init__(transformers.PreTrainedConfig())
        self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 3)
        self.eval()

    def forward(self, ids: torch.Tensor, how: Any = None) -> Any:
        logits = self.head(self.table(ids))
        if how == "by value" and logits.sum() > 0:
            logits = -logits
        if how == "singly" and ids.shape[0] != 1:
            raise ValueError("It takes no batches.")
        if how == "by size" and ids.shape[1] > 1:
            logits = logits + 1
        return transformers.modeling_outputs.MaskedLMOutput(logits=logits)


def builds(model: Any) -> list[sw.Compiled]:
    return model.forward.builds


def twins(model: Any, **options: Any) -> tuple[Any, Any]:
    return hf.accelerate(copy.deepcopy(model), **options), model


def ids(*shape: int) -> torch.Tensor:
    return torch.randint(9, shape)


@pytest.mark.parametrize(
    ("name", "model_class"),
    [("bert", "BertForMaskedLM"), ("llama", "LlamaModel"), ("resnet", "ResNetModel")],
)
@torch.no_grad()
def test_one_compilation_serves_every_size(name: str, model_class: str) -> None:
    fast, eager = twins(ARCHITECTURES[name]._replace(model_class=model_class).build(), strict=True)
    for sizes in ((1, 1), (3, 9), (1, 20), (2, 1)):
        inputs = ARCHITECTURES[name].inputs(*sizes)
        actual, expected = fast(**inputs), eager(**inputs)
        assert type(actual) is type(expected)
        assert_close(tensors(actual), tensors(expected))
    assert len(builds(fast)) == 1
    assert inspect.signature(fast.forward) == inspect.signature(eager.forward)


@pytest.fixture
def folder(tmp_path: Path) -> str:
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path)
    bert = ARCHITECTURES["bert"]._replace(model_class="BertForSequenceClassification")
    bert.build().save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_pipeline(folder: str) -> None:
    classify = transformers.pipeline("text-classification", folder)
    expected = [pytest.approx(x, abs=1e-5) for x in classify(TEXTS)]
    assert hf.accelerate(classify, strict=True) is classify
    assert classify(TEXTS) == expected
    assert classify(TEXTS, batch_size=3) == expected
    assert len(builds(classify.model)) == 1


def test_a_sentence_transformer(folder: str) -> None:
    encoder = SentenceTransformer(folder, device="cpu")
    expected = encoder.encode(TEXTS, convert_to_tensor=True)
    hf.accelerate(encoder, strict=True)
    for batch_size in (1, 2, 32):
        assert_close(encoder.encode(TEXTS, batch_size=batch_size, convert_to_tensor=True), expected)
    assert len(builds(encoder[0].auto_model)) == 1


def test_a_branch_on_a_size_is_compiled_both_ways() -> None:
    fast, eager = twins(Tiny(), strict=True)
    for x in (ids(1, 1), ids(2, 5), ids(1, 1), ids(1, 7)):
        assert_close(fast(x, "by size"), eager(x, how="by size"))
    assert len(builds(fast)) == 2


def test_a_model_that_takes_no_batches() -> None:
    fast, eager = twins(Tiny(), strict=True)
    for x in (ids(1, 4), ids(1, 7)):
        assert_close(fast(x, "singly"), eager(x, "singly"))
    assert len(builds(fast)) == 1
    with pytest.raises(ValueError, match="no batches"):
        fast(ids(2, 4), "singly")


def test_a_second_image_size_is_the_last_to_be_compiled_for() -> None:
    model = Tiny()
    model.table, model.head = torch.nn.Conv2d(2, 4, 3, padding=1), torch.nn.Identity()
    model.eval()
    fast, eager = twins(model, strict=True)
    for shape, count in (((1, 5, 4), 1), ((1, 8, 4), 2), ((3, 11, 4), 2), ((1, 5, 9), 2)):
        image = torch.randn(shape[0], 2, *shape[1:])
        assert_close(fast(image), eager(image))
        assert len(builds(fast)) == count


@torch.no_grad()
def test_one_trace_of_a_vit_serves_the_size_of_its_positions_too() -> None:
    config = transformers.ViTConfig(hidden_size=4, num_hidden_layers=0, image_size=12, patch_size=4)
    layer, sides = transformers.ViTModel(config).eval().embeddings, dict.fromkeys((2, 3), Dim.AUTO)
    with images_of_any_size():
        example = torch.randn(1, 3, 20, 20), None, True
        traced = torch.export.export(layer, example, dynamic_shapes=(sides, None, None)).module()
    for size in ((12, 12), (9, 21), (12, 13)):
        image = torch.randn(1, 3, *size)
        assert_close(traced(image, None, True), layer(image, None, True))


class Windows(torch.nn.Module):
    def forward(self, image: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(image, (0, (4 - image.shape[-1] % 4) % 4))
        return padded.view(*image.shape[:-1], padded.shape[-1] // 4, 4).cumsum(-1)


@torch.no_grad()
def test_images_that_are_padded_to_whole_windows() -> None:
    model = Tiny()
    model.table = Windows().eval()
    fast, eager = twins(model, strict=True, check=False)
    for width in (9, 14, 11, 21, 18):
        image = torch.randn(1, 2, 3, width)
        assert_close(fast(image), eager(image))
    assert len(builds(fast)) == 2


def test_gradients_are_eagers() -> None:
    fast, eager = twins(Tiny(), strict=True)
    x = ids(2, 5)
    for model in (fast, eager):
        model(x).logits.square().sum().backward()
    assert builds(fast)
    assert_close(*([p.grad for p in model.parameters()] for model in (fast, eager)))

    loss = fast(x).logits.sum()
    fast.train()
    with pytest.raises(sw.InputError, match="between forward and backward"):
        loss.backward()


def test_changed_weights_and_layers_are_seen() -> None:
    fast, eager = twins(Tiny(), strict=True)
    x, state, head = ids(2, 5), Tiny().state_dict(), torch.nn.Linear(4, 6).eval()
    for change in (
        lambda m: m,
        lambda m: m.load_state_dict(state),
        lambda m: m.add_module("head", head),
    ):
        change(fast), change(eager)
        assert_close(fast(x), eager(x))
    assert len(builds(fast)) == 1


@pytest.mark.parametrize(
    ("change", "how", "reason"),
    [
        (Tiny.train, None, "training mode"),
        (lambda m: m.head.register_forward_hook(lambda *io: 2 * io[2]), None, "hooks"),
        (Tiny.eval, object(), "given a"),
        (Tiny.eval, "by value", "could not trace"),
    ],
)
def test_what_cannot_be_compiled_runs_in_pytorch(change: Any, how: Any, reason: str) -> None:
    fast, eager = twins(Tiny())
    change(fast), change(eager)
    x = ids(2, 5)
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(2):
            assert_close(fast(x, how), eager(x, how))
    assert sum("PyTorch will run" in str(x.message) for x in caught) == 1
    with pytest.raises(sw.UnsupportedError, match=reason):
        hf.accelerate(fast, strict=True)(x, how)


def test_a_bad_call_raises_and_spoils_nothing() -> None:
    fast, eager = twins(Tiny())
    with pytest.raises(IndexError):
        fast(torch.full((2, 2), 9))
    with pytest.raises(TypeError, match="colour"):
        fast(ids(2, 2), colour=1)
    x = ids(3, 4)
    assert_close(fast(x), eager(x))
    assert len(builds(fast)) == 1


def test_threads_share_one_compilation() -> None:
    fast, eager = twins(Tiny(), strict=True)
    batches = [ids(n, n + 1) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(fast, batches)], [*map(eager, batches)])
    assert len(builds(fast)) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_its_own_weights(duplicate: Any) -> None:
    fast, x = hf.accelerate(Tiny(), strict=True), ids(2, 5)
    before, other = fast(x).logits, duplicate(fast)
    with torch.no_grad():
        other.head.bias += 1
    assert_close(other(x).logits, before + 1)
    assert_close(fast(x).logits, before)


def test_mistakes_are_reported_at_once() -> None:
    with pytest.raises(sw.InputError, match=r"not Linear\. Use stridewise\.compile"):
        hf.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(sw.InputError, match="Unknown options"):
        hf.accelerate(Tiny(), thread=2)
    with pytest.raises(sw.Error, match="abacus"):
        hf.accelerate(Tiny(), target="abacus")
