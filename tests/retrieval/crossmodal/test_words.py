"""Text encoders that take strings or token ids."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from advfast.data.pairs import Pairs
from advfast.errors import InputError
from advfast.retrieval.crossmodal import Encoders, ReGeNet, Target, attack, evaluate, generate
from advfast.retrieval.crossmodal.wording import Wording, wording_of

WORDS = [f"w{index}" for index in range(12)]
PAD, START = 0, 1


class Text(nn.Module):
    """Class c has the words 4c to 4c + 3, which are the ids from 2."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(14, 3, padding_idx=PAD)
        self.table.weight.data[1] = 0
        self.table.weight.data[2:] = torch.eye(3).repeat_interleave(4, 0) - 1 / 3
        self.table.weight.data[2:] *= torch.tensor([1.0, 1, 2, 4]).repeat(3)[:, None]

    def forward(self, ids):
        return self.table(ids).sum(1)


def tokenised(texts):
    rows = [[START] + [int(w[1:]) + 2 for w in x.lower().replace(",", "").split()] for x in texts]
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)


def system(form):
    random, labels, text = np.random.default_rng(0), np.arange(60) % 3, Text()
    chosen = [4 * c + random.integers(0, 4, random.integers(2, 7)) for c in labels]
    texts = [",  ".join(f"W{word}" for word in words) for words in chosen]
    images = np.eye(3)[labels] - 1 / 3 + 0.01 * random.normal(size=(60, 3))
    given = texts if form == "strings" else tokenised(texts)
    encoder = torch.no_grad()(lambda x: text(tokenised(x)).cpu()) if form == "strings" else text
    pairs = Pairs.from_arrays(images, given, labels, split=["query"] * 12 + ["train"] * 48)
    return Encoders(nn.Identity(), encoder, outputs="embeddings"), pairs, given


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("form", ["strings", "tokens"])
def test_replaced_words_are_listed_and_scored(tmp_path, form):
    model, pairs, given = system(form)
    options = {"modalities": "text", "words": 2, "iterations": [1, 9], "steps": 150}
    (task,) = attack("regenet,pgd", model, data=pairs, out=tmp_path, **options).tasks
    assert (task.clean, task.budget) == (pytest.approx(1), "2 words replaced")
    assert max(row.map for row in task.rows[:-1]) < 0.7 < task.rows[-1].map
    for name in ("regenet-given", "pgd-given", "noise"):
        records = lines(tmp_path / f"queries/text-{name}.jsonl")
        for record in records:
            text = given[record["row"]]
            words = text.split(",  ") if form == "strings" else text.tolist()
            assert len(record["replaced"]) <= 2
            for change in record["replaced"]:
                assert words[change["place"]] == change["old"] not in (PAD, START)
                words[change["place"]] = change["new"]
            assert record["text"] == (",  ".join(words) if form == "strings" else words)

    stored = [record["text"] for record in lines(tmp_path / "queries/text-regenet-given.jsonl")]
    regenet, labels = ReGeNet(tmp_path), pairs.labels[pairs.query]
    assert list(map(list, stored)) == list(map(list, regenet("text", given[:12], labels)))
    *_, path = generate(regenet, data=pairs, out=tmp_path / "one", words=1)
    assert max(len(record["replaced"]) for record in lines(path)) == 1
    with pytest.raises(InputError, match="another kind"):
        regenet("text", given[:12], labels, eps=0.1)
    with pytest.raises(InputError, match="give words"):
        evaluate("pgd", model, data=pairs, text_eps=0.1)


def test_the_search_finds_the_best_single_replacement(tmp_path):
    model, pairs, given = system("tokens")
    options = {"modalities": "text", "words": 1, "iterations": 30}
    path, _ = generate("pgd", model, data=pairs, out=tmp_path, **options)
    items = nn.functional.normalize(torch.tensor(pairs.image_features[pairs.train]))
    for row, found in enumerate(torch.tensor(np.load(path)["queries"])):
        own = pairs.labels[pairs.train, row % 3]
        anchor, every = items[own].mean(0) - items[~own].mean(0), [found]
        for place, word in product((given[row] > START).nonzero(), range(2, 14)):
            every.append(given[row].index_fill(0, place, word))
        losses = torch.cosine_similarity(model.text(torch.stack(every)), anchor[None])
        assert losses[0] <= losses.min() + 1e-3


def test_marks_and_padding_are_found():
    model, pairs, _ = system("tokens")
    wording = wording_of(Target(model, pairs))
    assert (wording.special, sorted(wording.words)) == ([PAD, START], [*range(2, 14)])


def test_a_string_keeps_all_but_the_replaced_words():
    wording, texts = Wording(["cat", "é"]), np.array(["  Don't—CAT?\n", "!", ""], object)
    assert wording.columns(texts).tolist() == [[-1, 2, -1, 0, -1]] + 2 * [[-1] * 5]
    found = wording.replaced(texts, torch.tensor([[1], [-1], [-1]]), torch.ones(3, 1).long())
    assert found.tolist() == ["  é—CAT?\n", "!", ""]


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_clip_like_model_by_its_folder(tmp_path, family):
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "?", *WORDS, "<end>"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", None, [("<end>", 14)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    marks = {"eos_token_id": 14, "bos_token_id": 1, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | marks | {"vocab_size": 15, "max_position_embeddings": 6},
        vision_config=sizes | {"image_size": 16, "patch_size": 8},
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}Model")(config).eval()
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    for part in (model, tokenizer, processor):
        part.save_pretrained(tmp_path)
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (20, 16, 16, 3), np.uint8)
    texts = [" ".join(random.choice(WORDS, 3 + row % 7)) for row in range(20)]
    pairs = Pairs.from_arrays(images, texts, split=["query"] * 12 + ["train"] * 8)
    options = {"iterations": 5, "query_labels": "given", "eps": 0.25, "precision": "fp32"}
    result = evaluate("pgd", tmp_path, data=pairs, **options)

    tokens = tokenizer(texts[:12], padding="max_length", truncation=True, max_length=6)
    inputs = {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask")}
    logits = model(**inputs, **processor(list(images[:12]), return_tensors="pt")).logits_per_image
    for task, scores in zip(result.tasks, (logits, logits.T), strict=True):
        ranks = (scores >= scores.diagonal()[:, None]).sum(1)
        assert task.clean == pytest.approx((1 / ranks).mean().item())
        assert task.rows[0].map < task.clean
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot load"):
        evaluate("pgd", tmp_path, data=pairs)
