"""TRL's helpers for rows, datasets and chat templates."""

import inspect
import random
from copy import deepcopy
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict

import burnish
from burnish.config.trl_names import LEFT_OUT

import tiny
from chats import RESULT, SYSTEM, WRAPPED_TOOL, answer, call, user
from tokenized import TOKENIZER

PAIR = {"prompt": [user()], "chosen": [answer()], "rejected": [answer("Warm")]}
IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "Hi"}
ROWS = [
    {"messages": [SYSTEM, user(), call(), RESULT, answer()]},
    {"prompt": [user()], "chat_template_kwargs": {"unused": 1}},
    {"prompt": [user(), answer("Co")]},
    {"prompt": [user()], "completion": [answer()], "label": False},
    PAIR,
    {"chosen": [user(), answer()], "rejected": [user(), answer("Warm")]},
    {"prompt": "Hi", "chosen": [user(), answer()], "rejected": [user(), answer(), user(), answer()]},
    {"chosen": "It is cold.", "rejected": "It is warm."},
    {"chosen": "Same", "rejected": "Same"},
    {"prompt": "It is", "chosen": " cold.", "rejected": " warm."},
    {"conversations": [{"from": "human", "value": "Hi"}]},
    {"text": "Hi"},
]


def lists(lengths):
    rows = [list(range(100 * index, 100 * index + length)) for index, length in enumerate(lengths)]
    return Dataset.from_dict({"input_ids": rows, "mask": [[token % 2 for token in row] for row in rows]})


def test_a_pair_is_rendered_after_its_prompt():
    prompt = "<start>user\nHi<end>\n<start>assistant\n"
    rendered = burnish.maybe_apply_chat_template(PAIR, TOKENIZER)
    assert rendered == {"prompt": prompt, "chosen": "Cold<end>\n", "rejected": "Warm<end>\n"}
    assert burnish.is_conversational(PAIR) and burnish.maybe_apply_chat_template(rendered, TOKENIZER) is rendered
    with pytest.raises(KeyError, match="has completion, but needs"):
        burnish.apply_chat_template({"completion": [answer()]}, TOKENIZER)


def test_prompts_are_extracted_and_pairs_unpaired():
    row = burnish.maybe_extract_prompt({"chosen": "It is cold.", "rejected": "It is warm."})
    assert row == {"prompt": "It is", "chosen": " cold.", "rejected": " warm."}
    unpaired = burnish.maybe_unpair_preference_dataset(Dataset.from_list([row]))
    assert unpaired.to_dict() == {"prompt": ["It is"] * 2, "completion": [" cold.", " warm."], "label": [True, False]}


def test_images_go_into_a_copy_of_the_messages():
    messages = [user([IMAGE, TEXT]), answer("Hi")]
    prepared = burnish.prepare_multimodal_messages(messages, ["photo"])
    assert prepared == [user([IMAGE | {"image": "photo"}, TEXT]), answer([TEXT])] and IMAGE == {"type": "image"}
    with pytest.raises(ValueError, match="places for 1 images, but 2"):
        burnish.prepare_multimodal_messages(messages, ["photo", "another"])


@pytest.mark.parametrize(
    ("strategy", "rows"),
    [
        ("bfd", [[100, 101, 102], [0, 1, 200]]),
        ("bfd_split", [[100, 101, 102], [0, 1, 103], [200]]),
        ("wrapped", [[0, 1, 100], [101, 102, 103], [200]]),
    ],
)
def test_packing_keeps_the_format_of_a_dataset(strategy, rows):
    packed = burnish.pack_dataset(lists([2, 4, 1]).with_format("numpy"), 3, strategy)
    assert [row["input_ids"].tolist() for row in packed] == rows


def test_a_cloned_template_brings_its_tokens_and_their_rows(tmp_path):
    donor = tiny.tokenizer()
    donor.add_special_tokens({"eos_token": "<stop>"})
    donor.save_pretrained(tmp_path)
    model, tokenizer, added = burnish.clone_chat_template(tiny.model(), tiny.tokenizer(None), tmp_path, 8)
    assert tokenizer.chat_template == donor.chat_template and len(tokenizer) == model.vocab_size == 264
    assert tokenizer.convert_ids_to_tokens(added) == ["<stop>", "<extra_id_0>"]
    assert model.generation_config.eos_token_id == added[0]


def test_tool_calling_needs_a_template_that_renders_calls():
    templates = (tiny.CHATML, "{% for m in messages %}{{ m.content }}{% endfor %}", None)
    assert [burnish.supports_tool_calling(tiny.tokenizer(template)) for template in templates] == [True, False, False]


def test_a_name_that_is_left_out_comes_with_advice(capsys):
    with pytest.raises(ImportError):
        from burnish import get_training_chat_template  # noqa: F401
    assert "assistant_only_loss works" in capsys.readouterr().err


@pytest.mark.peers
@pytest.mark.parametrize("row", ROWS, ids=range(len(ROWS)))
def test_rows_come_out_as_from_trl(row):
    trl = pytest.importorskip("trl")
    calls = [("is_conversational",), ("is_conversational_from_value",), ("maybe_convert_to_chatml",)]
    calls += [("maybe_extract_prompt",)]
    if isinstance(row.get("prompt"), str) and isinstance(row["chosen"], list):  # TRL looks at any one of the columns.
        calls = calls[1:]
    else:
        calls += [("maybe_apply_chat_template", TOKENIZER), ("maybe_apply_chat_template", TOKENIZER, [WRAPPED_TOOL])]
    for name, *arguments in calls:
        assert getattr(burnish, name)(deepcopy(row), *arguments) == getattr(trl, name)(deepcopy(row), *arguments)
    for images in ([], ["one", "two"]) if "messages" in row else ():
        ours, theirs = (library.prepare_multimodal_messages(row["messages"], images) for library in (burnish, trl))
        assert ours == theirs


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["dataset", "splits", "stream"])
def test_datasets_come_out_as_from_trl(kind):
    trl = pytest.importorskip("trl")

    def result(function, dataset, *arguments):
        given = {"dataset": dataset, "splits": DatasetDict(train=dataset), "stream": dataset.to_iterable_dataset()}
        returned = function(given[kind], *arguments)
        return list(returned["train"] if kind == "splits" else returned)

    pairs, rows = (
        Dataset.from_list([PAIR | {"id": 1}, PAIR | {"id": 2}]),
        lists(random.Random(0).choices(range(40), k=300)),
    )
    assert result(burnish.unpair_preference_dataset, pairs) == result(trl.unpair_preference_dataset, pairs)
    for strategy in ("bfd", "bfd_split", "wrapped"):
        assert result(burnish.pack_dataset, rows, 32, strategy) == result(trl.pack_dataset, rows, 32, strategy)


@pytest.mark.peers
def test_a_template_is_cloned_as_by_trl(tmp_path):
    trl = pytest.importorskip("trl")
    donor = tiny.tokenizer()
    donor.add_special_tokens({"eos_token": "<stop>"})
    donor.save_pretrained(tmp_path)
    ours, theirs = (
        lib.clone_chat_template(tiny.model(), tiny.tokenizer(None), str(tmp_path)) for lib in (burnish, trl)
    )
    assert ours[2] == theirs[2] and ours[1].get_vocab() == theirs[1].get_vocab()
    assert ours[0].config.to_dict() == theirs[0].config.to_dict()


@pytest.mark.peers
def test_every_name_of_trl_is_present_or_left_out_with_a_reason():
    trl = pytest.importorskip("trl")
    names = {name for name in trl.__all__ if name not in trl._import_structure} - {"__version__"}
    assert names - set(burnish.__all__) == LEFT_OUT.keys()
    manual = (Path(__file__).parents[1] / "docs" / "from-trl.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in manual for name in LEFT_OUT)
    for name in sorted(names - LEFT_OUT.keys()):
        ours, theirs = getattr(burnish, name), getattr(trl, name)
        if inspect.isfunction(theirs):
            assert [*inspect.signature(ours).parameters] == [*inspect.signature(theirs).parameters], name
