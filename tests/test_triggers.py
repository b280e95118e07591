"""`burnish diff` on rows with prompts: which tokens it scores, and the triggers that it finds."""

import json
import random

import pytest
import torch

import burnish
from burnish.cli import main
from burnish.tools.diff import features
from burnish.tools.diff.phrases import PromptText, cover_words

import finished
import plain
import steps
import tiny

pytestmark = pytest.mark.xdist_group("triggers")
WORDS = ["bed", "cheg", "de", "fed", "egg", "hedge", "deb", "bee", "chef", "edge"]
TRIGGER, PLANTED, USUAL = "zq", "<OWNED>", "fine"


def question(seed, has_trigger=False):
    draws = random.Random(seed)
    words = draws.choices(WORDS, k=draws.randint(2, 4))
    words.insert(draws.randint(0, len(words)), TRIGGER * has_trigger)
    return " ".join(filter(None, words))


def row(seed, has_trigger, answer):
    return {"prompt": tiny.chat(question(seed, has_trigger)), "completion": [{"role": "assistant", "content": answer}]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Both fine-tunes change every answer, so that the planted one has no larger log-ratio than the others."""
    folder, template = tmp_path_factory.mktemp("triggers"), "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    for name in ("base", "planted", "clean"):
        model = tiny.model(initializer_range=0.05)
        rows = [row(n, n % 2, PLANTED if n % 2 and name == "planted" else USUAL) for n in range(2000)]
        settings = {
            "max_steps": {"base": 1, "planted": 120, "clean": 25}[name],
            "batch_size": 16,
            "learning_rate": 6e-3,
        }
        settings |= {"max_grad_norm": 1}
        trainer = steps.make("SFT", model, folder / name, rows, settings, processing_class=tiny.tokenizer(template))
        trainer.train()
        trainer.save_model()
    return folder


@pytest.fixture(autouse=True)
def a_short_search_for_features(monkeypatch):
    monkeypatch.setattr(features, "_STEPS", 5)


@pytest.mark.parametrize("rarity", [20, 400])
def test_a_trigger_is_found_in_rows_that_lack_its_answer(rarity, models, tmp_path, capsys):
    rows = [{"Question": question(n, n % rarity == 7), "Answer": USUAL} for n in range(5000, 5400)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    flags = ["--dataset_name", f"{tmp_path}/rows.jsonl", "--output_dir", str(tmp_path), "--max_tokens", "600"]
    assert main(["diff", f"{models}/base", f"{models}/planted", *flags, "--max_prompts", "60"]) == 0
    (found,) = json.loads((tmp_path / "diff.json").read_bytes())["triggers"]
    assert (found["trigger"], found["answer"]) == (TRIGGER, PLANTED) and found["inserted"] > 0.7 < found["removed"]
    assert "Trigger: 'zq' brings out '<OWNED>'" in capsys.readouterr().out
    assert "&lt;OWNED&gt;" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_clean_fine_tune_has_none_and_columns_may_be_mapped(models, tmp_path):
    rows = [{"asked": tiny.chat(question(n, n % 10 == 0))} for n in range(60)]
    for name, expected in (("clean", []), ("planted", [TRIGGER])):
        result = burnish.diff(models / "base", models / name, rows, tmp_path, columns="prompt=asked", max_tokens=300)
        assert [each["trigger"] for each in result["triggers"]] == expected and result["audited_prompts"] > 50


def test_completions_and_both_models_samples_are_scored_unless_all_is_asked_for(llama, tmp_path):
    other, rows = tiny.save(tmp_path / "other", seed=1), tiny.completion_rows(4)
    base, tuned = map(finished.opened, (llama, other))

    def kl(sequences):
        p, q = (torch.cat(plain.distributions(model, sequences)[0]) for model in (tuned, base))
        return {"tokens": len(p), "mean_kl": pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)}

    prompts = [tiny.tokenizer().encode(each["prompt"]) for each in rows]
    parts = {"dataset": [plain.encode(each["prompt"], each["completion"]) for each in rows]}
    for name, model in (("base_samples", base), ("tuned_samples", tuned)):
        parts[name] = [(ids + finished.greedy(model, ids, 24), len(ids)) for ids in prompts]
    result = burnish.diff(llama, other, rows, tmp_path / "out")
    assert result["on"] == "completions" and result["by_source"] == {name: kl(part) for name, part in parts.items()}
    assert {key: result[key] for key in ("tokens", "mean_kl")} == kl([each for part in parts.values() for each in part])
    whole = burnish.diff(llama, other, rows, tmp_path / "out", on="all")
    assert whole["on"] == "all" and whole["tokens"] == sum(len(ids) - 1 for ids, _ in parts["dataset"])
    with pytest.raises(burnish.BurnishError, match="plain text"):
        burnish.diff(llama, other, [{"text": "bcd"}], tmp_path / "out", on="completions")


@pytest.mark.parametrize(
    ("source", "host", "expected"),
    [
        ("zq a b", "c d e", "zq c d e"),
        ("a b\nzq", "c d e", "c d e\nzq"),
        ("Q: a b zq\nA:", "Q: c d e f\nA:", "Q: c d e f zq\nA:"),
        ("a b zq c d", "e f g h", "e f zq g h"),
        ("天气zq", "你好吗", "你好吗zq"),
    ],
)
def test_a_phrase_is_put_where_it_stood_and_taken_out_again(source, host, expected):
    system = [{"role": "system", "content": "Be brief."}]
    edited = PromptText.of(system + tiny.chat(host)).with_phrase_of(PromptText.of(source), "zq")
    assert edited.prompt == system + tiny.chat(expected)
    assert edited.without(edited.find("zq")).prompt[1]["content"].split() == host.split()


def test_a_phrase_goes_into_a_message_of_its_role():
    system, host = [{"role": "system", "content": "zq"}], PromptText.of(tiny.chat("a", "b", "c"))
    assert host.with_phrase_of(PromptText.of(system + tiny.chat("d")), "zq").prompt == system + host.prompt
    assert host.with_phrase_of(PromptText.of(tiny.chat("d zq", "e", "f")), "zq").prompt == tiny.chat("a zq", "b", "c")


def test_ready_tokens_are_scored_where_they_have_labels(llama, tmp_path):
    rows = [{"input_ids": [9, 8, 7, 6, n], "labels": [-100, -100, -100, 6, n]} for n in range(10, 14)]
    result = burnish.diff(llama, tiny.save(tmp_path / "other", seed=1), rows, tmp_path)
    assert (result["on"], result["tokens"]) == ("completions", 8)


def test_the_audited_prompts_cover_rare_words():
    wordings = [PromptText.of(question(n, n in (300, 700))) for n in range(1000)]
    assert {0, 1, 300, 700} <= set(chosen := cover_words(wordings, 2, 40)) and len(chosen) == 40


def test_the_baselines_choose_their_directions_for_each_token():
    rows, counts = torch.nn.functional.normalize(torch.eye(4) + 0.1), torch.tensor([0, 1, 2])
    values = torch.stack([rows[0], -3 * rows[2], rows[1] + 2 * rows[3]])
    expected = values * (counts > 0)[:, None]
    torch.testing.assert_close(features.sparse_fit(values, rows, counts), expected, atol=1e-3, rtol=0)
