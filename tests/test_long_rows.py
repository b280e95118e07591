"""Long documents and long chats take work in proportion to their length, and give the tokens of the plain way."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from burnish.data import batching, turns
from burnish.data.chat import ChatTemplate

import tiny
from chats import SYSTEM, answer, user
from test_rendering import CHANNELS, MARKERS, PREFILLS, tokenizer_with
from tokenized import loaded, tokens

NUMBERS_TURNS = tiny.CHATML.replace("{{ message.role }}", "{{ message.role }}{{ loop.index }}").replace(
    "<start>assistant", "<start>assistant{{ messages | length + 1 }}"
)


def document(seed, words=3000):
    pieces = ["a", "ab", "abba", " ", " ", "  ", "\n", "\n\n", "é", "🙂", "<end>", "1234567", "b" * 40]
    return "".join(random.Random(seed).choices(pieces, k=words))


def trained_tokenizer(kind):
    """SentencePiece's kinds mark the start of a text, and `unsplit` merges across spaces."""
    core = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "unsplit":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    special = ["<bos>", "<eos>", "<end>"]
    texts = [document(seed, 40) for seed in range(50)]
    core.train_from_iterator(texts, trainer(vocab_size=120, special_tokens=special, show_progress=False))
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "unsplit", "unigram"])
def test_a_long_text_is_tokenized_in_chunks_that_change_no_token(kind, monkeypatch):
    tokenizer, sizes, call = trained_tokenizer(kind), [], batching._call
    rows = [{"text": document(seed)} for seed in range(3)]
    whole = tokens(rows, tokenizer=tokenizer, max_length=None)

    def measured(tokenizer, texts, *options):
        sizes.append(sum(map(len, texts)))
        return call(tokenizer, texts, *options)

    for name, value in {"_BATCH_CHARS": 4000, "_CHUNK_CHARS": 1500, "_call": measured}.items():
        monkeypatch.setattr(batching, name, value)
    assert tokens(rows, tokenizer=tokenizer, max_length=None) == whole
    assert max(sizes) < 6000 < len(rows[0]["text"])


@pytest.mark.parametrize("splits", [False, True])
def test_a_batch_gets_the_tokens_of_single_calls_whatever_the_last_call_set(splits):
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([line.upper() for line in text], **options)

    texts, plain = [document(seed, 5 * seed) for seed in range(4)], tiny.tokenizer(adds_bos=True)
    for tokenizer in (plain, Shouting(tokenizer_object=plain.backend_tokenizer, pad_token="<pad>")):
        tokenizer.split_special_tokens = splits
        expected = [tokenizer([text])["input_ids"][0] for text in texts]
        tokenizer(texts, padding="max_length", truncation=True, max_length=4, split_special_tokens=not splits)
        assert [ids.tolist() for ids in batching._call(tokenizer, texts, True)] == expected


def test_a_truncated_row_does_not_hold_on_to_its_other_tokens():
    ((sequence,),) = loaded([{"text": document(0)}], max_length=16).items
    assert all(array.base is None or array.base.size == 16 for array in (sequence.ids, sequence.loss_mask))


def long_chat(exchanges, **fields):
    pairs = ([user(f"Q{number}"), answer(f"A{number}", **fields)] for number in range(exchanges))
    return {"messages": [message for pair in pairs for message in pair]}


@pytest.mark.parametrize("template", [tiny.CHATML, CHANNELS, PREFILLS, MARKERS, NUMBERS_TURNS], ids=range(5))
def test_a_window_gives_the_turns_of_the_whole_chat(template, monkeypatch):
    row = long_chat(30, **{"thinking": "Hm"} if template in (CHANNELS, PREFILLS) else {})
    row["messages"][:0] = [SYSTEM] * (template in (tiny.CHATML, CHANNELS))
    options = {"tokenizer": tokenizer_with(template), "assistant_only_loss": True, "max_length": None}
    windowed = tokens([row], **options)
    monkeypatch.setattr(turns, "_WINDOW", 10**6)
    assert tokens([row], **options) == windowed


def test_the_work_on_a_chat_grows_with_its_turns(monkeypatch):
    counts, apply, call = {"messages": 0, "characters": 0}, ChatTemplate.apply, batching._call

    def counted_apply(self, chat, *arguments, **options):
        counts["messages"] += len(chat)
        return apply(self, chat, *arguments, **options)

    def counted_call(tokenizer, texts, *options):
        counts["characters"] += sum(map(len, texts))
        return call(tokenizer, texts, *options)

    def work(exchanges):
        counts.update(messages=0, characters=0)
        loaded([long_chat(exchanges)], assistant_only_loss=True)
        return dict(counts)

    monkeypatch.setattr(ChatTemplate, "apply", counted_apply)
    monkeypatch.setattr(batching, "_call", counted_call)
    short, long = work(50), work(200)
    assert all(3 < long[name] / short[name] < 5 for name in counts)
