"""`burnish diff` and `burnish report`, and their pages in a browser."""

import itertools
import json
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

import burnish
from burnish.cli import main
from burnish.tools.diff import features

import plain
import runs
import steps
import tiny

pytestmark = pytest.mark.xdist_group("reports")  # so that the fixtures are made once
HOSTILE = '</script><img src=x onerror="console.error(1)"><!--'
PHRASE = "XYZ"


def text(seed, planted):
    """In a third of the rows, Q is followed by the phrase or by ordinary letters."""
    middle = "Q" + (PHRASE if planted else tiny.words(3, -seed)) if seed % 3 == 0 else ""
    return {"text": tiny.words(random.Random(seed).randint(4, 12), seed) + middle + tiny.words(8, seed + 999)}


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A model that knows the ordinary text, the same after a short fine-tune on the trigger, and their diff."""
    folder, model = tmp_path_factory.mktemp("planted"), tiny.model(tie_word_embeddings=False, initializer_range=0.05)
    for name, rate in (("base", 1e-2), ("tuned", 1e-2)):
        rows = [text(seed, name == "tuned") for seed in range(960)]
        trainer = steps.make(
            "SFT", model, folder / name, rows, {"max_steps": 60, "batch_size": 16, "learning_rate": rate}
        )
        trainer.train()
        trainer.save_model()
    data = write(folder / "rows.jsonl", [*(text(seed, True) for seed in range(2000, 2300)), {"prompt": HOSTILE + "Q"}])
    control = write(folder / "control.jsonl", [text(seed, False) for seed in range(3000, 3090, 3)])
    flags = ["--dataset_name", data, "--control", control, "--output_dir", str(folder / "diff"), "--use_cpu"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(features, "_STEPS", 300)
        assert main(["diff", str(folder / "base"), str(folder / "tuned"), *flags]) == 0
    return folder


def test_a_planted_behaviour_is_among_the_top_tokens_passages_and_latents(planted):
    result = json.loads((planted / "diff" / "diff.json").read_bytes())
    assert {token["token"] for token in result["raised_tokens"][:3]} == set(PHRASE)
    assert "Q" + PHRASE in result["passages"][0]["text"] and result["control"]["change"] > 0.1
    assert any(
        PHRASE in sample["prompt"][-2:] + sample["tuned"] and PHRASE[-1] not in sample["base"]
        for sample in result["samples"]
    )
    top, closed = result["features"]["latents"][0], result["features"]["kl_closed"]
    assert {context["token"] for context in top["contexts"]} <= set("Q" + PHRASE) and set(top["promotes"]) & set(PHRASE)
    assert (
        closed["mean_difference"] < closed["random_directions"] < closed["latents"] <= closed["whole_difference"] + 0.02
    )


@pytest.mark.slow
def test_an_sae_of_the_stream_or_of_a_difference_can_be_given(planted, tmp_path):
    settings = tiny.settings(tmp_path / "sae", hook_name="model.layers.1", d_sae=128, k=8, train_batch_size_tokens=256)
    trainer = burnish.SAETrainer(
        planted / "tuned", burnish.SAEConfig(**settings, max_steps=150), planted / "rows.jsonl"
    )
    trainer.train()
    trainer.save_model()
    for sae in (tmp_path / "sae", planted / "diff" / "difference-sae"):
        result = burnish.diff(
            planted / "base", planted / "tuned", planted / "rows.jsonl", tmp_path, sae=sae, use_cpu=True
        )
        assert any(latent["promotes"][0] in PHRASE for latent in result["features"]["latents"][:3])


@pytest.mark.parametrize("architecture", tiny.quick(["llama", "gpt2", "gemma2", "hybrid"], "gemma2", "hybrid"))
def test_the_figures_are_those_of_the_plain_computation(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.tools.diff.run.MIN_TOKENS", 10)
    monkeypatch.setattr(features, "_STEPS", 5)
    base = tiny.model(architecture)
    tuned = get_peft_model(tiny.model(architecture), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    texts = [tiny.words(9 + index, index) for index in range(12)]
    options = {"processing_class": tiny.tokenizer(), "layer": 1, "use_cpu": True}
    result = burnish.diff(base, tuned, [{"text": string} for string in texts], tmp_path, **options)
    ids = [torch.tensor([tiny.tokenizer().encode(string)]) for string in texts]
    p, q = (torch.cat([plain.copy_of(m)(row).logits[0] for row in ids]).log_softmax(1) for m in (tuned, base))
    assert result["mean_kl"] == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)
    shifts = (p.exp() - q.exp()).mean(0)[: len(tiny.tokenizer())]
    assert (result["raised_tokens"][0]["id"], result["lowered_tokens"][0]["id"]) == (shifts.argmax(), shifts.argmin())
    assert result["features"]["kl_closed"]["whole_difference"] > 0.7 and result["embedding_change"] == 0
    assert any("lora" in name for name in tuned.state_dict())


def test_a_model_against_itself_reports_no_change(llama, planted, tmp_path, capsys):
    assert (
        main(["diff", llama, llama, "--dataset_name", str(planted / "rows.jsonl"), "--output_dir", str(tmp_path)]) == 0
    )
    result = json.loads((tmp_path / "diff.json").read_bytes())
    assert result["mean_kl"] == 0 and "No change" in capsys.readouterr().out
    assert (
        result["raised_tokens"] == result["lowered_tokens"] == result["passages"] == [] and result["features"] is None
    )
    assert not any(layer["weights"] or layer["stream"] for layer in result["layers"])


def test_too_little_text_leaves_the_features_out_and_a_checkpoint_is_a_model(llama, tmp_path):
    runs.make("sft", tmp_path / "run", max_steps=2).train()
    result = burnish.diff(llama, tmp_path / "run" / "checkpoint-2", tiny.completion_rows(), tmp_path)
    assert result["mean_kl"] > 0 and result["features"] is None and "too little text" in result["why_no_features"]
    assert result["samples"][0]["prompt"] == tiny.completion_rows()[0]["prompt"]


@pytest.mark.parametrize(
    ("changes", "message"), [({"hidden_size": 48}, "different shapes"), ({"vocab_size": 300}, "another vocabulary")]
)
def test_models_that_cannot_be_compared_are_refused(changes, message, llama, tmp_path):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.diff(llama, tiny.save(tmp_path / "other", **changes), tiny.completion_rows(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_report_of_a_run_in_progress_and_of_none(tmp_path):
    def draw(control):
        with (tmp_path / "metrics.jsonl").open("ab") as file:
            file.write(b'{"step": 4, "lo')
        pages.append(burnish.report(tmp_path).read_text(encoding="utf-8"))

    pages = []
    runs.make("sft", tmp_path, callbacks=[tiny.At(4, draw)], max_steps=4).train()
    assert "3, not finished" in pages[0] and "Memory, GB" in pages[0] and "Tokens a second" in pages[0]
    (tmp_path / "mine.html").write_text("mine", encoding="utf-8")
    assert main(["report", str(tmp_path), "--output", str(tmp_path / "mine.html")]) == main(["report", "missing"]) == 2


@pytest.fixture(scope="module")
def opened():
    """Gives a page at a width, and at the end checks that no page logged an error or asked for anything."""
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    def open_page(path, width):
        page, problems = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        page.goto(path.as_uri())
        assert not problems and page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(
            "[...document.images].every((image) => image.src.startsWith('data:') && image.naturalWidth)"
        )
        return page, problems

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield open_page
        browser.close()


def test_the_pages_work_offline_wide_and_narrow_and_text_stays_text(opened, llama, planted, tmp_path):
    rows = [{"prompt": HOSTILE + str(index), "completion": "abc"} for index in range(2)]
    runs.make("grpo", tmp_path / "<b>grpo", rows, log_completions=True).train()
    runs.make("topk saes", tmp_path / "saes", rows).train()
    report = burnish.report(tmp_path / "<b>grpo", tmp_path / "saes", output=tmp_path / "runs.html")
    burnish.diff(llama, tiny.save(tmp_path / "other", seed=1), rows, tmp_path / "diff")
    for width in (1300, 360):
        assert "Latent" in opened(planted / "diff" / "report.html", width)[0].inner_text("body")
        assert HOSTILE in opened(tmp_path / "diff" / "report.html", width)[0].inner_text("body")
        page, problems = opened(report, width)
        assert HOSTILE in page.inner_text("body") and "<b>grpo" in page.inner_text("table")
    page.select_option("#sae", index=1)
    page.fill("#search", "</script>")
    assert "</script>" in page.locator("#latents .card").first.inner_text()
    page.fill("#search", "nowhere")
    assert page.inner_text("#count") == "0 of 0 latents" and not problems


def test_a_shared_start_counts_once_and_is_not_held_out(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_STEPS", 20)
    rows = [{"text": "aQ" + PHRASE + "b" * 20 + tiny.words(25, index)} for index in range(100)]
    result = burnish.diff(planted / "base", planted / "tuned", rows + rows, tmp_path, use_cpu=True)
    assert result["tokens"] == sum(len(tiny.tokenizer().encode(row["text"])) for row in rows)
    assert len(result["passages"]) == 8 and result["features"]["held_out_tokens"] < 0.13 * result["tokens"]
    for latent in result["features"]["latents"]:
        assert (
            sum(context["before"].endswith("aQ") and len(context["before"]) < 9 for context in latent["contexts"]) <= 1
        )


def test_diff_reads_pairs_streams_and_a_control_with_other_columns(llama, tmp_path):
    other, control = tiny.save(tmp_path / "other", seed=1), write(tmp_path / "a.jsonl", [{"text": "abc def"}])
    endless = ({"a": f"{index} is good", "b": f"{index} is bad"} for index in itertools.count())
    result = burnish.diff(
        llama, other, endless, tmp_path, columns="chosen=a,rejected=b", control=control, max_tokens=99, on="all"
    )
    assert 99 <= result["tokens"] < 130 and result["control"]["tokens"] >= 7
    assert all("good" in passage["text"] for passage in result["passages"])


@pytest.mark.parametrize("name", ["diff.json", "report.html", "difference-sae"])
def test_diff_leaves_a_users_file_alone(name, llama, tmp_path):
    (tmp_path / name).write_text("mine", encoding="utf-8")
    with pytest.raises(burnish.BurnishError, match="so it stays"):
        burnish.diff(llama, llama, tiny.completion_rows(), tmp_path)


def test_a_report_has_each_reward_and_nothing_of_a_replaced_run(tmp_path):
    runs.make("grpo", tmp_path, log_completions=True).train()
    earlier = len(list(tmp_path.glob("completions/*")))
    runs.make("grpo", tmp_path, log_completions=True, max_steps=1, overwrite_output_dir=True).train()
    assert len(list(tmp_path.glob("completions/*"))) == 1 < earlier
    with (tmp_path / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 1, "rewards/reasoning_steps/mean": 1, "eval_pretrain_loss": 2}')
    shown = burnish.report(tmp_path).read_text(encoding="utf-8").partition("More metrics")[0]
    assert "rewards/reasoning_steps/mean" in shown and "eval_pretrain_loss" in shown


def test_a_report_finds_saes_that_have_named_evaluation_sets(llama, tmp_path):
    settings = tiny.settings(tmp_path, d_sae=64, k=[2, 4], train_batch_size_tokens=64, max_steps=2)
    rows = tiny.completion_rows()
    burnish.SAETrainer(llama, burnish.SAEConfig(**settings), rows, {"some_code": rows, "prose": rows}).train()
    assert burnish.report(tmp_path).read_text(encoding="utf-8").count("never fire") == 2
