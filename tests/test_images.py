"""Vision-language policies: the equivalence suite, sampling, resuming, and rows with images."""

import base64
import io
import itertools
import json
from functools import partial
from itertools import product
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import burnish
from burnish.cli import main
from burnish.data.sft import SFTPreprocessor
from burnish.data.stats import DatasetStats
from burnish.models.vision import vision_parameters

import plain
import runs
import seeing
import tiny
from seeing import ARCHITECTURES, IMAGE, picture
from stand_in import Loopback

ONLINE = ("GRPO", "RLOO", "OnlineDPO", "Distillation")
METHODS = {"SFT": seeing.sft, "DPO": seeing.dpo} | {name: partial(seeing.sampled, name) for name in ONLINE}
SWITCHES = {
    "one micro-batch": {"micro_batch_tokens": 10_000},
    "cut, recomputed and offloaded": {
        "micro_batch_tokens": 60,
        "activation_checkpointing": True,
        "activation_offloading": True,
    },
    "separate rows": {"disabled_fast_paths": ["packing"]},
    "padded": {"padded": True, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize(("setup", "method"), tiny.covering(product(ARCHITECTURES, SWITCHES), METHODS), ids=str)
def test_a_switch_gives_the_plain_gradient(setup, method, tmp_path):
    architecture, switch = setup
    step = METHODS[method](architecture, tmp_path, SWITCHES[switch])
    assert step[0].model_wrapper.runner.vision.can_pack == (switch != "separate rows")
    plain.assert_same_step(*step)


@pytest.mark.parametrize(
    ("architecture", "method", "switch"), tiny.covering(seeing.TODAYS, ["SFT", "DPO", "GRPO"], list(SWITCHES)[:2])
)
def test_the_qwen_and_gemma_families_are_packed_with_the_plain_gradient(architecture, method, switch, tmp_path):
    step = METHODS[method](architecture, tmp_path, SWITCHES[switch])
    vision = step[0].model_wrapper.runner.vision
    assert vision.can_pack and vision.bidirectional_layers == {"gemma3": {0, 1}, "gemma4": {0}}.get(architecture, set())
    plain.assert_same_step(*step, tolerance=1e-4 if architecture == "qwen3_5" else 2e-5)


@pytest.mark.parametrize("architecture", tiny.quick(seeing.TODAYS, "qwen3_5", "gemma3"))
def test_the_engine_samples_them_as_the_trainer_scores(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.rollout.transformers_sampler.TransformersSampler.sample", None)
    trainer = online("GRPO", architecture, seeing.model(architecture), tmp_path, max_steps=1)
    trainer.train()
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 1e-4


def online(name, architecture, model, folder, rows=None, **settings):
    extra = (
        {"teacher_model": seeing.model(architecture, 1)}
        if name == "Distillation"
        else {"reward_funcs": runs.noisy_reward}
    )
    settings = (
        {"max_completion_length": 6, "batch_size": 4}
        | ({"num_generations": 4} if name in ONLINE[:2] else {})
        | settings
    )
    return seeing.trainer(name, architecture, model, folder, rows or seeing.completion_rows(), settings, **extra)


@pytest.mark.parametrize(
    ("setup", "name"),
    tiny.covering(product(ARCHITECTURES, [[], ["packing"]]), ["GRPO", "RLOO", "Distillation"]),
    ids=str,
)
def test_a_model_biased_to_its_image_token_never_samples_it(setup, name, tmp_path):
    architecture, disabled = setup  # Without packing, it samples through `generate`.
    model, drawn = seeing.model(architecture), []
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor([IMAGE, 9]), 30))
    trainer = online(
        name, architecture, model, tmp_path, max_steps=3, suppress_tokens=[9], disabled_fast_paths=disabled
    )
    sample = trainer._generator.sampler.sample
    trainer._generator.sampler.sample = lambda *asked: drawn.append(sample(*asked)) or drawn[-1]
    trainer.train()
    assert not {IMAGE, 9} & {
        token for groups in drawn for group in groups for completion in group for token in completion.ids
    }
    # So the sampler's positions after an image, in all their axes, are those of training.
    assert max(tiny.logged(trainer, "sampling/sampling_logp_difference/mean") or [0]) < 1e-4


@pytest.mark.parametrize("name", ["KTO", "ORPO"])
def test_the_other_methods_on_pairs_train_the_tower_alike_packed_and_alone(name, tmp_path):
    def towers(switch):
        model, settings = seeing.model("idefics3"), SWITCHES[switch] | {"optim": "sgd", "learning_rate": 0.1}
        seeing.trainer(name, "idefics3", model, tmp_path / switch, seeing.preference_rows(), settings).train()
        return vision_parameters(model)

    packed = towers("one micro-batch")
    torch.testing.assert_close(packed, towers("separate rows"))
    assert not all(map(torch.equal, packed, vision_parameters(seeing.model("idefics3"))))


@pytest.mark.parametrize(("frozen", "passes"), [(False, 3), (True, 1)])
def test_the_tower_runs_once_a_prompt_and_can_be_frozen(frozen, passes, tmp_path):
    """Once each for the sampler, the reference and the policy; a frozen one once for all."""
    model, calls = seeing.model("idefics3"), []
    before = [weight.detach().clone() for weight in vision_parameters(model)]
    settings = {"beta": 0.1, "freeze_vision_tower": frozen, "learning_rate": 1e-2}
    trainer = online("GRPO", "idefics3", model, tmp_path, seeing.completion_rows()[1:2], **settings)
    model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == passes and all(map(torch.equal, before, vision_parameters(model))) == frozen


@pytest.mark.parametrize(("name", "architecture"), tiny.covering(["SFT", "GRPO"], ARCHITECTURES))
def test_a_run_resumes_bit_for_bit(name, architecture, tmp_path):
    def make(folder):
        settings = {"max_steps": 4, "batch_size": 4, "learning_rate": 3e-3, "save_strategy": "steps", "save_steps": 2}
        if name == "GRPO":
            return online(name, architecture, seeing.model(architecture), folder, **settings)
        return seeing.trainer(
            name, architecture, seeing.model(architecture), folder, seeing.completion_rows(), settings
        )

    whole, broken, resumed = make(tmp_path / "whole"), make(tmp_path / "broken"), make(tmp_path / "broken")
    whole.train()
    broken.add_callback(runs.crash_after(3))
    with pytest.raises(runs.Crash):
        broken.train()
    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(runs.weights(resumed), runs.weights(whole), rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    seeing.model("idefics3").save_pretrained(folder)
    seeing.processor("idefics3").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "flags", tiny.quick([[], ["--use_peft", "--lora_target_modules", "q_proj"]], []), ids=["full", "lora"]
)
def test_the_command_reads_paths_beside_the_file_and_saves_the_processor(flags, saved, tmp_path):
    (tmp_path / "pictures").mkdir()
    picture(0).save(tmp_path / "pictures" / "a.png")
    rows = [{"messages": tiny.chat("what?", "this"), "image": "pictures/a.png"}, {"messages": tiny.chat("q", "a")}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    places = ["--model_name_or_path", saved, "--dataset_name", str(tmp_path / "rows.jsonl"), "--use_cpu", *flags]
    assert main(["sft", *places, "--output_dir", str(tmp_path / "out"), "--max_steps", "1"]) == 0
    assert main(["verify", "sft", *places]) == main(["plan", "sft", *places]) == main(["data", "sft", *places]) == 0
    inputs = AutoProcessor.from_pretrained(tmp_path / "out")(
        text=["<image>"], images=[[picture(0)]], return_tensors="pt"
    )
    assert AutoModelForImageTextToText.from_pretrained(tmp_path / "out")(**inputs).logits.isfinite().all()


def test_an_adapter_on_a_frozen_tower_leaves_it_alone(saved, tmp_path):
    args = burnish.SFTConfig(**tiny.settings(tmp_path, freeze_vision_tower=True))
    config = LoraConfig(target_modules="all-linear")
    trainer = burnish.SFTTrainer(saved, args, train_dataset=seeing.completion_rows(), peft_config=config)
    assert trainer._weights.masters and all("text_model" in name for name in trainer._weights.masters)


def encoded(rows, processing_class=None, **fields):
    stats = DatasetStats("rows")
    preprocessor = SFTPreprocessor(processing_class or seeing.processor("idefics3"), burnish.SFTConfig(**fields))
    return [sequence for (sequence,) in tiny.encoded(preprocessor, rows, stats)], stats


def as_bytes(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def asking(*parts):
    return [
        {"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]},
        {"role": "assistant", "content": "a"},
    ]


def test_every_way_to_give_an_image_gives_the_processors_tokens(tmp_path):
    image, data, chat = picture(0), as_bytes(picture(0)), tiny.chat("what?", "a")
    image.save(path := tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    rows = [
        {"messages": chat, "image": source} for source in (image, data, path, str(path), {"bytes": data, "path": None})
    ]
    rows += [
        {"messages": asking({"type": "image"}), "images": [image]},
        {"messages": asking({"type": "image", "image": image})},
    ]
    rows += [{"messages": asking({"type": "image_url", "image_url": {"url": url}})}]
    table = datasets.Dataset.from_list([{"messages": chat, "images": [image]}])
    processor = seeing.processor("idefics3")
    expected = processor(text=["<start>user\n<image>what?<end><start>assistant\na<end>"], images=[[image]])[
        "input_ids"
    ][0]
    sequences = encoded(rows)[0] + encoded(table)[0]
    assert all(
        sequence.ids.tolist() == list(expected) and sequence.images == sequences[0].images for sequence in sequences
    )
    assert sequences[0].loss_mask.any() and not sequences[0].loss_mask[sequences[0].ids == IMAGE].any()


def test_llavas_marker_places_an_image_for_any_model():
    processor = seeing.processor("qwen2_5_vl")
    processor.tokenizer.add_tokens(["<seen>"], special_tokens=True)
    processor.tokenizer.chat_template = seeing.TEMPLATE.replace("<image>", "<seen>")
    processor.image_token, processor.image_token_id = "<seen>", processor.tokenizer.convert_tokens_to_ids("<seen>")
    (sequence,), _ = encoded([{"messages": tiny.chat("q", "a", "<image>?", "b"), "image": picture(0)}], processor)
    assert IMAGE not in sequence.ids and processor.decode(sequence.ids[: sequence.images[0].start]).count("user") == 2


def test_images_are_upright_and_rgb():
    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    clear, deep = Image.new("RGBA", (8, 8), (9, 9, 9, 0)), Image.fromarray(np.full((8, 8), 128 * 257, np.uint16))
    images = [as_bytes(upright.rotate(90, expand=True), exif=exif), *map(as_bytes, (clear, clear.convert("LA"), deep))]
    images += [as_bytes(upright.convert(mode)) for mode in ("L", "P")]
    decoded = [
        sequence.images[0].image.open() for sequence in encoded([{"text": "<image>a", "image": i} for i in images])[0]
    ]
    assert decoded[0].tobytes() == upright.tobytes() and {image.mode for image in decoded} == {"RGB"}
    assert [image.getpixel((0, 0)) for image in decoded[1:4]] == [(255,) * 3, (255,) * 3, (128,) * 3]


def test_truncation_never_cuts_through_an_image():
    rows = [{"text": lead + "<image>ab", "image": picture(0)} for lead in ("xy", "x" * 20)]
    kept, stats = encoded(rows, max_length=10)
    assert [sequence.images for sequence in kept] == [()] and stats.dropped == {
        "with an image across the limit of max_length=10": 1
    }


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "<image>", "image": "missing.png"}, "the image missing.png cannot be used: No such file"),
        ({"text": "<image>", "image": b"nonsense"}, "not an image that can be decoded"),
        ({"text": "<image>", "image": as_bytes(picture(0))[:200]}, "truncated"),
        ({"text": "<image>", "image": as_bytes(Image.new("1", (9500, 9500)))}, "9500 x 9500 pixels"),
        ({"text": "<image>", "image": 5}, "must be a PIL image, bytes or a path"),
        ({"text": "<image><image>", "image": picture(0)}, "1 image for 2 placeholders"),
        ({"text": "none", "images": [picture(0)]}, "1 image for 0 placeholders"),
        ({"messages": asking({"type": "image"})}, "0 images for 1 placeholder"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_named_with_its_row(row, message):
    with pytest.raises(burnish.BurnishError, match=f"rows, row 2: .*{message}"):
        encoded([{"text": "fine"}, row])


def test_a_text_model_refuses_images():
    with pytest.raises(burnish.BurnishError, match="row 1: it has images, but the model takes only text"):
        encoded([{"messages": asking({"type": "image", "image": picture(0)})}], tiny.tokenizer())


class ImageServer(Loopback):
    requests = 0

    def answer(self, method, path, body):
        self.requests += 1
        return 404 if "missing" in path else 200, as_bytes(picture(0))


def test_a_url_is_fetched_only_when_asked():
    with ImageServer() as server:
        rows = [{"text": "<image>a", "image": f"{server.url}/a.png"}]
        with pytest.raises(burnish.BurnishError, match="fetched only with fetch_image_urls"):
            encoded(rows)
        assert not server.requests
        assert encoded(rows, fetch_image_urls=True)[0][0].images[0].image.open().tobytes() == picture(0).tobytes()


@pytest.mark.parametrize(
    ("name", "patch", "message"),
    [
        ("missing.png", {}, "404 Not Found"),
        ("a.png", {"_MAX_BYTES": 100}, "more than 100 bytes"),
        ("a.png", {"time": SimpleNamespace(monotonic=itertools.count(step=31).__next__)}, "or 30 seconds"),
    ],
)
def test_a_download_that_fails_or_exceeds_a_limit_is_a_bad_row(name, patch, message, monkeypatch):
    for attribute, value in patch.items():
        monkeypatch.setattr(f"burnish.data.images.{attribute}", value)
    with ImageServer() as server, pytest.raises(burnish.BurnishError, match=f"row 1: the image http.*{message}"):
        encoded([{"text": "<image>a", "image": f"{server.url}/{name}"}], fetch_image_urls=True)
