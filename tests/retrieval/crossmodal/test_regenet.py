import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from advfast.errors import InputError
from advfast.retrieval.crossmodal import ReGeNet, Target, attack, evaluate
from advfast.retrieval.crossmodal.budgets import Box, Words
from advfast.retrieval.crossmodal.decoys import Decoys
from advfast.retrieval.crossmodal.fast import FastTraining
from advfast.retrieval.crossmodal.losses import likelihood
from advfast.retrieval.crossmodal.paper import PULL, SOFTNESS, PaperTraining
from advfast.settings.retrieval import ReGeNetRecipe


def test_decoys_are_disjoint_from_every_label_set():
    decoys = Decoys(5, 2)
    decoys.choose(torch.randn(40, 8).sign(), torch.rand(40, 5) < 0.3)
    labels = torch.tensor(list(itertools.product([False, True], repeat=5)))
    adversarial, slots = decoys(labels)
    assert not (adversarial * labels).any()
    assert adversarial.sum(1).tolist() == [1] * 31 + [0]
    assert torch.equal(slots.any(1), ~labels[:, decoys.chosen].all(1))


@pytest.mark.parametrize("seed", range(5))
def test_word_budgets_hold(seed):
    torch.manual_seed(seed)
    x, direction, budget = (
        (torch.rand(20, 9) < 0.4).float(),
        torch.randn(20, 9),
        Words(3 * seed + 1),
    )
    for result in (budget.apply(x, direction), budget.from_scores(x, direction)):
        assert set(result.unique().tolist()) <= {0, 1}
        assert 0 < (result != x).sum(1).max() <= budget.count
    assert torch.equal(budget.apply(x, 0 * direction), x)


def test_losses_follow_their_formulas(target):
    budget, rows = Box(0.5, bounded=True), target.pairs.train[:6]
    training = PaperTraining(target, {"text": budget}, ReGeNetRecipe("paper", gamma=2, phi=3))
    (x,), y = target.load("text", [rows]), target.labels(rows)
    training.bag_of_words = False  # so that the texts go in as they are
    critic_loss, generator_loss = (loss for _, loss, _ in training.losses(({"text": x}, y), 1.0))

    decoy, guide, slots = training.model.guidance(y)
    scores, feature = training.model.generators["text"](x, guide, slots)
    fake = (x + 0.5 * scores.tanh()).clamp(0, 1)

    def judged(batch, labels, flag):
        wanted = torch.cat([labels, torch.full((6, 1), flag)], dim=1)
        return (training.critics["text"](batch) - wanted).square().mean()

    torch.testing.assert_close(critic_loss, (judged(x, y, 0.0) + judged(fake, decoy, 1.0)) / 2)
    codes, clean, known = (
        target.relaxed("text", fake, SOFTNESS),
        target.train_codes["image"],
        target.train_labels,
    )
    upsilon, similar = codes @ clean.T / 2, y.float() @ known.float().T
    printed = F.softplus(-upsilon) + similar * upsilon  # the second term of Eq. 6
    relevance = (printed[similar == 1].mean() + printed[similar == 0].mean()) / 2
    relevance += PULL * likelihood(codes, clean, decoy @ known.float().T > 0).mean()
    relevance += (
        PULL * likelihood(codes, training.gcn(feature, guide), decoy @ y.float().T > 0).mean()
    )
    reconstruction = (fake - x).square().mean() + 0.1 * (codes - codes.sign()).square().mean()
    expected = relevance + 2 * reconstruction + 3 * judged(fake, decoy, 0.0)
    torch.testing.assert_close(generator_loss, expected)


def test_training_texts_lose_words_and_gain_common_ones(target):
    training = PaperTraining(target, {"text": Words(1)}, ReGeNetRecipe("paper"))
    training.word_shares = torch.tensor([0.1, 0.5, 0])
    texts = training.reworded(torch.tensor([1.0, 0, 0]).expand(20_000, 3), 0.5, 0.3)
    torch.testing.assert_close(texts.mean(0), torch.tensor([0.5, 0.15, 0]), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "parts", [{}, {"recipe": "paper"}, {"gcn": False}, {"label_network": False}], ids=str
)
def test_learns_with_and_without_its_parts(encoders, pairs, tmp_path, parts):
    options = {"data": pairs, "words": 3, "precision": "fp32"}
    if "label_network" in parts:
        # The images' class is only a faint tint, which the colour augmentation hides.
        options["modalities"] = "text"
    result = attack(
        "regenet",
        encoders,
        out=tmp_path,
        steps=300 if "label_network" in parts else 80,
        width=4,
        **options,
        **parts,
    )
    assert result.recipe == ("paper" if parts else "fast")
    for task in result.tasks:
        assert task.clean == 1
        assert max(row.map for row in task.rows if row.method == "regenet") < 0.7


def test_stored_generators_serve_new_queries_and_budgets(encoders, pairs, target, tmp_path):
    options = {"data": pairs, "query_labels": "given"}
    first = attack("regenet", encoders, out=tmp_path / "a", steps=20, **options)
    again = attack("regenet", encoders, out=tmp_path / "b", generator=tmp_path / "a", **options)
    for task, other in zip(first.tasks, again.tasks, strict=True):
        assert (task.rows[0].map, task.rows[0].per) == (other.rows[0].map, other.rows[0].per)
    with pytest.raises(InputError, match="another kind"):
        attack(
            "regenet", encoders, out=tmp_path / "c", generator=tmp_path / "a", words=2, **options
        )

    regenet, (x,) = ReGeNet(tmp_path / "a"), target.load("image", [pairs.query])
    labels = target.infer_labels("image", x)
    assert torch.equal(labels, target.labels(pairs.query))
    assert (255 * (regenet("image", x, labels) - x)).round().abs().max() == 8
    assert (255 * (regenet("image", x, labels, eps="2/255") - x)).round().abs().max() == 2
    for queries, given, message in [(x - 1, labels, "lie in"), (x, labels[:, :1], "multi-hot")]:
        with pytest.raises(InputError, match=message):
            regenet("image", queries, given)


def test_fast_trains_on_windows_and_then_on_whole_images(pairs, encoders):
    sides = []
    image = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3), *encoders.image)
    image.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[2]))
    target = Target(replace(encoders, image=image), pairs, precision="fp32", progress=False)
    budgets, rows = {"image": Box(8 / 255, True, True)}, pairs.train[:2]
    training = FastTraining(target, budgets, ReGeNetRecipe(tile=8, window=12))
    batch = {"image": next(target.load("image", [rows]))}, target.labels(rows)
    assert training.model.generators["image"].tiles[0].std() > 0.5  # from photos
    for progress, side in [(0.1, 12), (0.9, 20)]:
        training.phase(progress)
        training.loss(batch, progress)
        assert sides[-1] == side


def test_only_what_is_searched_is_encoded(pairs, encoders):
    read = []
    counted = replace(pairs, read_image=lambda *at: read.append(at[0]) or pairs.read_image(*at))
    split = replace(counted, train=pairs.train[:30], database=pairs.train[20:])
    options = {"modalities": "image", "iterations": 1, "progress": False}
    (task,) = evaluate("pgd", encoders, data=split, **options).tasks
    assert task.clean == 1
    assert max(read) == pairs.train[29]
