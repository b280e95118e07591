"""Streams are read as training goes, shuffled, mixed, and resumed exactly."""

import itertools
import json
import random

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from test_resume import saved_steps

import burnish
from burnish.data.sources import Mixture
from burnish.data.splits import Split
from burnish.data.stream_rows import interleaved, shuffled

import runs
import steps
import tiny

SAVING = {"lr_scheduler_type": "constant", "save_strategy": "steps", "save_steps": 3, "batch_size": 5}


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("burnish.data.streams.WINDOW", 8)


def numbered(count=None, prefix=""):
    return ({"text": f"{prefix}{index}"} for index in itertools.islice(itertools.count(), count))


class Again:
    """A stream that can be read again."""

    def __init__(self, make):
        self.make, self.reads = make, 0

    def __iter__(self):
        for row in self.make():
            self.reads += 1
            yield row


class Recording(burnish.SFTTrainer):
    def prepare_steps(self, examples, round):
        texts = [self.processing_class.decode(example[0].ids[:-1]) for example in examples]
        vars(self).setdefault("seen", []).append(texts)
        return super().prepare_steps(examples, round)


def trained(stream, folder, max_steps, resume=None, first=False, **fields):
    kind = type("Recording", (Recording,), {"_reads_streams_first": first})
    trainer = steps.make(kind, tiny.model(), folder, stream, SAVING | {"max_steps": max_steps} | fields)
    trainer.train(resume)
    return trainer


def test_the_first_step_of_a_long_run_comes_after_few_rows(tmp_path):
    stream = Again(numbered)
    trainer = steps.make(Recording, tiny.model(), tmp_path, stream, {"max_steps": 1_000_000})
    trainer.add_callback(tiny.At(1, lambda control: setattr(control, "should_training_stop", True)))
    trainer.train()
    assert stream.reads < 2500 and max(map(int, trainer.seen[0])) > 100


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 60), st.integers(0, 70))
def test_a_buffer_gives_each_row_once_and_none_early(count, size):
    rows = list(shuffled(range(count), size, 0))
    assert sorted(rows) == list(range(count)) and all(row <= place + size for place, row in enumerate(rows))


@pytest.mark.parametrize(
    ("shares", "repeats", "expected"), [(None, True, "aAbBcd"), ([1, 2], True, "AaBAbBAcBAdBA"), ([1, 2], False, "AaB")]
)
def test_a_mixture_keeps_its_shares(shares, repeats, expected):
    assert "".join(interleaved([lambda: iter("abcd"), lambda: iter("AB")], shares, repeats)) == expected


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("drops", [False, True])
def test_a_stream_that_ends_begins_again_in_another_order(drops, tmp_path):
    trainer = trained(numbered(22), tmp_path, 9, shuffle_buffer_size=6, dataloader_drop_last=drops, save_strategy="no")
    assert list(map(len, trainer.seen)) == [5] * 4 + [5 if drops else 2] + [5] * 4
    assert (
        len({*itertools.chain(*trainer.seen[: 5 - drops])}) == 22 - 2 * drops
        and trainer.seen[0] != trainer.seen[5 - drops]
    )


def test_a_short_stream_has_epochs_and_sequential_keeps_its_order(tmp_path):
    trainer = trained(numbered(10), tmp_path, 4, train_sampling_strategy="sequential")
    assert trainer.state.epoch == 2 and trainer.seen == [list("01234"), list("56789")] * 2


def streamed_file(folder):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, numbered(17, "f"))), encoding="utf-8")
    return Split(str(folder / "rows.jsonl"), streaming=True)


def drawn():
    random.seed(3)
    return ({"text": str(random.random())} for _ in itertools.count())


STREAMS = {
    "a generator that ends": lambda folder: numbered(23),
    "with unusable rows": lambda folder: (
        {"text": row["text"] if index % 3 else 5} for index, row in enumerate(numbered())
    ),
    "drawn at random": lambda folder: Again(drawn),
    "a file": streamed_file,
    "a mixture": lambda folder: Mixture(
        [numbered(), streamed_file(folder), datasets.Dataset.from_list(list(numbered(4, "d")))], [3, 2, 1]
    ),
}


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(("name", "packing"), tiny.covering(STREAMS, [False, True]))
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(name, packing, tmp_path):
    fields = {"shuffle_buffer_size": 7, "skip_bad_rows": True, "packing": packing, "max_length": 24}
    unbroken = trained(STREAMS[name](tmp_path), tmp_path / "once", 11, **fields)
    for step in (3, 9):
        checkpoint = tmp_path / "once" / f"checkpoint-{step}"
        resumed = trained(STREAMS[name](tmp_path), tmp_path / f"{step}", 11, checkpoint, **fields)
        assert resumed.seen == unbroken.seen[step:]
        torch.testing.assert_close(runs.weights(resumed), runs.weights(unbroken), atol=0, rtol=0)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("name", tiny.quick(["grpo", "dpo", "kto", "async"], "async"))
def test_other_methods_resume_on_a_stream(name, tmp_path):
    kind, rows = {"grpo": "GRPO", "async": "AsyncGRPO"}.get(name, name.upper()), tiny.preference_rows(40)
    online = {"num_generations": 2, "batch_size": 6, "max_completion_length": 4} if "GRPO" in kind else {}
    online |= {"dynamic_sampling": True} if name == "grpo" else {"max_staleness": 2} if online else {}
    rewards = {"reward_funcs": lambda completion_ids, **_: [sum(ids) % 2 for ids in completion_ids]} if online else {}

    def run(folder, resume=None):
        fields = SAVING | {"max_steps": 6, "shuffle_buffer_size": 7, "learning_rate": 1e-3} | online
        trainer = steps.make(kind, tiny.model(), folder, iter(rows), fields, **rewards)
        trainer.train(resume)
        return runs.weights(trainer)

    unbroken = run(tmp_path / "once")
    torch.testing.assert_close(run(tmp_path / "twice", tmp_path / "once" / "checkpoint-3"), unbroken, atol=0, rtol=0)


@pytest.mark.usefixtures("small_windows")
def test_a_stream_that_has_changed_is_refused(tmp_path):
    trained(numbered(), tmp_path, 6, shuffle_buffer_size=4)
    changed = ({"text": "x"} if index > 20 else row for index, row in enumerate(numbered()))
    with pytest.raises(burnish.BurnishError, match="the stream gives other rows than it did"):
        trained(changed, tmp_path, 9, True, shuffle_buffer_size=4)
    with pytest.raises(burnish.BurnishError, match="shuffle buffer: was 4 rows"):
        trained(numbered(), tmp_path, 9, True, shuffle_buffer_size=5)


@pytest.mark.usefixtures("small_windows")
def test_a_late_bad_row_stops_the_run_after_a_save(tmp_path):
    def rows():
        return ({"text": 5} if index == 28 else row for index, row in enumerate(numbered()))

    with pytest.raises(burnish.BurnishError, match="row 29"):
        trained(rows(), tmp_path, 9, shuffle_buffer_size=0)
    assert trained(rows(), tmp_path, 6, True, shuffle_buffer_size=0, skip_bad_rows=True).seen[1] == [
        "25",
        "26",
        "27",
        "29",
        "30",
    ]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("name", ["a generator that ends", "a mixture"])
def test_a_run_that_read_its_stream_first_goes_on_in_that_order(name, tmp_path):
    unbroken = trained(STREAMS[name](tmp_path), tmp_path / "once", 6, first=True)
    resumed = trained(STREAMS[name](tmp_path), tmp_path / "twice", 6, tmp_path / "once" / "checkpoint-3")
    assert resumed.seen == unbroken.seen[3:]


@pytest.mark.usefixtures("small_windows")
def test_an_sae_trains_on_a_stream_and_resumes(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.trainers.sae._EVAL_TOKENS", 32)

    def run(folder, resume=None):
        stream = Again(lambda: ({"text": tiny.words(30, index)} for index in itertools.count()))
        fields = {
            "train_batch_size_tokens": 64,
            "n_batches_in_buffer": 2,
            "d_sae": 16,
            "k": 2,
            "shuffle_buffer_size": 9,
        }
        fields |= {"training_tokens": 10**9, "save_strategy": "steps", "save_steps": 4, "context_size": 16}
        trainer = burnish.SAETrainer(llama, burnish.SAEConfig(**tiny.settings(folder, **fields)), stream)
        trainer.add_callback(tiny.At(20, lambda control: setattr(control, "should_training_stop", True)))
        trainer.train(resume)
        assert stream.reads < 1000
        return trainer.sae.state_dict()

    unbroken = run(tmp_path / "once")
    torch.testing.assert_close(run(tmp_path / "twice", tmp_path / "once" / "checkpoint-16"), unbroken, atol=0, rtol=0)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("place", ["generator", "formatting_func"])
def test_a_users_random_numbers_are_drawn_again_on_resuming(place, tmp_path):
    def run(folder, resume=None):
        random.seed(3)
        rows = ({"text": str(random.random())} for _ in itertools.count()) if place == "generator" else numbered(30)
        options = {} if place == "generator" else {place: lambda row: f"{row['text']} {random.random():.3f}"}
        fields = SAVING | {"max_steps": 12, "shuffle_buffer_size": 7}
        trainer = steps.make(Recording, tiny.model(), folder, rows, fields, **options)
        trainer.train(resume)
        return trainer.seen

    unbroken = run(tmp_path / "once")
    for step in (3, 9):
        assert run(tmp_path / str(step), tmp_path / "once" / f"checkpoint-{step}") == unbroken[step:]


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(
    ("rows", "drops", "saved"), [(22, False, [5, 10, 12]), (22, True, [4, 8, 12]), (40, False, [8, 12])]
)
def test_a_long_stream_saves_at_the_end_of_each_epoch(rows, drops, saved, tmp_path):
    trainer = trained(numbered(rows), tmp_path, 12, save_strategy="epoch", dataloader_drop_last=drops)
    epochs = tiny.logged(trainer, "epoch")
    assert saved_steps(tmp_path) == saved and epochs == sorted(epochs) and epochs[saved[0] - 1] == 1


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("is_new", [True, False])
def test_a_token_that_comes_late_is_trained_or_warned_of(is_new, tmp_path, caplog):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    model.model.embed_tokens.weight.data[3] = 0
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer.add_tokens([f"<{number}>" for number in range(30 * is_new)])
    rows = ({"text": "b" if index < 20 else "<29>" if is_new else "<start>"} for index in itertools.count())
    args = burnish.SFTConfig(**tiny.settings(tmp_path / "out", max_steps=6, batch_size=5, shuffle_buffer_size=0))
    trainer = burnish.SFTTrainer(
        str(tmp_path / "base"), args, None, rows, processing_class=tokenizer, peft_config=LoraConfig(r=2)
    )
    trainer.train()
    assert (len(tokenizer) - 1 in (trainer.model.active_peft_config.trainable_token_indices or ())) == is_new
    assert caplog.text.count("never learned '<start>', and the adapter leaves those rows frozen") == (not is_new)


@pytest.mark.usefixtures("small_windows")
def test_a_column_that_comes_late_is_none_until_then(tmp_path, caplog):
    answers = []

    def reward(completions, answer, **columns):
        answers.extend(answer)
        return list(map(len, completions))

    rows = ({"prompt": "b"} | ({"answer": 1} if index >= 12 else {}) for index in itertools.count())
    fields = {"max_steps": 2, "batch_size": 20, "num_generations": 2, "max_completion_length": 1}
    steps.make("GRPO", tiny.model(), tmp_path, rows, fields | {"shuffle_buffer_size": 0}, reward_funcs=reward).train()
    assert answers == [None] * 24 + [1] * 16 and caplog.text.count("no column 'answer'") == 1
