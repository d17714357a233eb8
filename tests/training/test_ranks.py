"""Real processes, which talk through gloo on the loopback interface."""

import signal
import time
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file

from advfast.data.loader import shuffled
from advfast.errors import InputError
from advfast.settings.training import Length
from advfast.training import ranks
from advfast.training.loop import cosine_decay
from tests.training.toy_job import BATCH, DATA, SAMPLES, At, Crash, Gan, metrics, train, weights


def by_hand(steps):
    """The plain toy training on whole batches, without the loop. Returns weights and losses."""
    torch.manual_seed(0)
    method, losses = Gan(plain=True), []
    for step, rows in zip(range(steps), shuffled(SAMPLES, BATCH, 0), strict=False):
        for optimizer, rate in zip(method.optimizers, (0.01, 0.1), strict=True):
            optimizer.param_groups[0]["lr"] = rate * cosine_decay(step / steps)
        for _, loss, optimizer in method.losses({"number": 0, "x": DATA[rows]}, 0):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    return dict(method.maker.state_dict()), losses


@pytest.mark.parametrize(("count", "accumulate"), [(1, 3), (2, 1), (3, 2)])
def test_ranks_and_pieces_give_the_whole_batchs_gradient(on_ranks, tmp_path, count, accumulate):
    assert on_ranks(count, train, tmp_path, plain=True, accumulate=accumulate) == [None] * count
    expected, losses = by_hand(12)
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), expected)
    assert [row["loss"] for row in metrics(tmp_path)] == pytest.approx(losses, rel=1e-4)
    assert metrics(tmp_path)[-1]["samples"] == 12 * BATCH


def test_a_batch_must_have_a_sample_for_each_piece(tmp_path):
    with pytest.raises(InputError, match="too small"):
        train(tmp_path / "run", accumulate=BATCH + 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_it_resumes_exactly(on_ranks, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    on_ranks(2, train, whole)
    for step, rank in ((4, 1), (7, 0)):
        outcomes = on_ranks(2, train, broken, hook=At(step, signal.SIGKILL, rank))
        assert outcomes[rank] == "dead"
        assert outcomes[1 - rank].startswith("ConnectionError: lost contact")
    stopped = on_ranks(2, train, broken, hook=At(9, signal.SIGTERM, 1), checkpoint_every=1000)
    assert stopped == ["SystemExit: 143"] * 2
    assert metrics(broken)[-1]["step"] == 9
    assert on_ranks(2, train, broken) == [None, None]
    assert weights(broken) == weights(whole)


def until_one_hangs(folder):
    def hook(method, step):
        if step == 3 and ranks.rank() == 1:
            time.sleep(4)

    ranks.gather(None)  # the short wait is not for processes that are still starting
    ranks._STEP_PATIENCE = timedelta(seconds=2)
    train(folder, hook=hook)


def test_a_silent_rank_ends_the_job(on_ranks, tmp_path):
    for outcome in on_ranks(2, until_one_hangs, tmp_path):
        assert outcome.startswith("ConnectionError: lost contact")


def test_another_number_of_ranks_goes_on_with_the_same_batches(on_ranks, tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, plain=True, hook=At(4))
    on_ranks(2, train, tmp_path, plain=True, hook=At(8, signal.SIGTERM))
    with pytest.warns(UserWarning, match="after 2 rank"):
        train(tmp_path, plain=True)
    torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), by_hand(12)[0])


def unevenly_for_a_time(folder):
    draws = []

    def hook(method, step):
        draws.append(torch.rand(()).item())
        time.sleep(0.01 * ranks.rank())

    train(folder, Length(minutes=0.005), hook=hook, checkpoint_every=0.1)
    return draws


def test_minutes_end_at_one_step_and_ranks_draw_their_own_numbers(on_ranks, tmp_path):
    first, second = on_ranks(2, unevenly_for_a_time, tmp_path)
    assert len(first) == len(second) == metrics(tmp_path)[-1]["step"]
    assert first[0] != second[0]


def with_own_settings(folder):
    train(folder, settings={"seed": ranks.rank()})


def each_alone(folder):
    own = folder / str(ranks.rank())
    with ranks.alone():
        train(own)


def test_refusals_reach_every_rank(on_ranks, tmp_path, whole):
    for outcome in on_ranks(2, train, whole):
        assert outcome.startswith(f"InputError: {whole} holds a finished run")
    for outcome in on_ranks(2, with_own_settings, tmp_path / "run"):
        assert "different settings" in outcome
    assert not (tmp_path / "run").exists()


def test_ranks_can_work_alone(on_ranks, tmp_path):
    assert on_ranks(2, each_alone, tmp_path) == [None, None]
    on_ranks(1, train, tmp_path / "single")
    assert weights(tmp_path / "0") == weights(tmp_path / "1") == weights(tmp_path / "single")
