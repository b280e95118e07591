"""Episodes on several ranks, and with images."""

import pytest
import torch

import burnish
from burnish.distributed import world_group

import agents
import seeing
import tiny
from ranks import Ranks

LAYOUTS = {"data": {}, "fsdp": {"fsdp": True}, "tensor": {"tp_size": 2}, "context": {"cp_size": 2}}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


def logs_of(folder, kind, layout, resume=None):
    calls = []

    class Counted(agents.Counter):
        def reset(self, **row):
            calls.append(row)
            return super().reset(**row)

    settings = {"batch_size": 12, "max_steps": 3, "save_strategy": "steps", "save_steps": 2, "optim": "sgd", **layout}
    settings |= {"max_staleness": 1} if kind == "AsyncGRPO" else {}
    arguments, words = {"tools": None, "environment_factory": Counted}, (*agents.CALLS, agents.THOUGHT)
    trainer = agents.make(folder, kind, agents.FORGETTING, words, arguments=arguments, **settings)
    trainer.train(resume_from_checkpoint=resume)
    logs = [tiny.logged(trainer, name) for name in ("reward", "tools/call_frequency", "grad_norm")]
    return torch.tensor(logs), sum(world_group().all_gather_object(len(calls)))


@pytest.mark.xdist_group("agents on ranks")
@pytest.mark.parametrize("kind", tiny.quick(("GRPO", "AsyncGRPO"), "AsyncGRPO"))
@pytest.mark.parametrize("layout", tiny.quick(LAYOUTS, "data"))
def test_two_ranks_train_as_one_does_and_play_each_episode_once(two, tmp_path, kind, layout):
    expected, episodes = logs_of(tmp_path / "one", kind, {})
    for logs, played in two.call(logs_of, tmp_path / "two", kind, LAYOUTS[layout]):
        torch.testing.assert_close(logs, expected, rtol=1e-3, atol=1e-5)
        assert played == episodes == 36
    resumed, _ = logs_of(tmp_path / "resumed", kind, {}, tmp_path / "two" / "checkpoint-2")
    torch.testing.assert_close(resumed, expected, rtol=1e-3, atol=1e-5)


SEEING = agents.KEEPING.replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)


class Camera:
    def reset(self, level, **row):
        return [{"type": "image", "image": seeing.picture(level)}, {"type": "text", "text": "<image> now"}]

    def add(self, a: int, b: int) -> list:
        """Take a picture.

        Args:
            a: Its seed.
            b: Nothing.
        """
        return [{"type": "text", "text": "see"}, {"type": "image", "image": seeing.picture(a, (16, 40))}]


@pytest.mark.parametrize("kind", tiny.quick(("GRPO", "AsyncGRPO"), "AsyncGRPO"))
@pytest.mark.parametrize("architecture", tiny.quick(seeing.ARCHITECTURES, "qwen2_5_vl"))
def test_an_environment_shows_images(tmp_path, architecture, kind):
    processor, recorder = seeing.processor(architecture), agents.Recorder()
    processor.chat_template = SEEING
    processor.tokenizer.add_tokens(list(agents.CALLS))
    settings = agents.settings(tmp_path, processor.tokenizer, agents.CALLS, max_completion_length=250)
    args, model = getattr(burnish, f"{kind}Config")(**settings), seeing.model(architecture)
    trainer = getattr(burnish, f"{kind}Trainer")(
        model, recorder, args, agents.rows(), processing_class=processor, environment_factory=Camera
    )
    trainer.train()
    assert recorder.messages("tool")[0]["content"][1]["image"].size == (16, 40)
    assert any(seeing.IMAGE in each["completion_ids"] for each in recorder.episodes)
    assert tiny.logged(trainer, "tools/failure_frequency") == [0]
    assert tiny.logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 1e-4


def test_an_image_for_a_model_without_eyes_is_a_failure(tmp_path):
    recorder, show = agents.Recorder(), agents.tool(lambda a, b: Camera().add(a, b))
    trainer = agents.make(tmp_path, arguments={"tools": [show], "reward_funcs": recorder}, max_completion_length=300)
    trainer.train()
    assert tiny.logged(trainer, "tools/failure_frequency") == [1] and "image" in recorder.messages("tool")[0]["content"]
