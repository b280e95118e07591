"""Teach SmolVLM which way an arrow points, on pictures that this script draws."""

import random
import tempfile

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from burnish import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Which way does the arrow point: up, left, down or right? Answer in one word."
DIRECTIONS = ("up", "left", "down", "right")


def draw(direction):
    picture = Image.new("RGB", (512, 512), tuple(random.randint(200, 255) for _ in range(3)))
    x, y, size = random.randint(170, 340), random.randint(170, 340), random.randint(25, 50)
    outline = [(0, -3), (2, -1), (0.6, -1), (0.6, 3), (-0.6, 3), (-0.6, -1), (-2, -1)]
    colour = tuple(random.randint(0, 150) for _ in range(3))
    ImageDraw.Draw(picture).polygon([(x + size * a, y + size * b) for a, b in outline], colour)
    return picture.rotate(90 * DIRECTIONS.index(direction))


def rows(count):
    return [
        {
            "image": draw(direction),
            "prompt": [{"role": "user", "content": QUESTION}],
            "completion": [{"role": "assistant", "content": direction}],
        }
        for direction in DIRECTIONS * (count // 4)
    ]


def accuracy(model, processor, held_out):
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text, right = processor.apply_chat_template(chat, add_generation_prompt=True), 0
    for row in held_out:
        inputs = processor(text=text, images=[row["image"]], return_tensors="pt").to(model.device)
        answer = model.generate(**inputs, max_new_tokens=2, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        right += processor.decode(answer).strip().lower().startswith(row["completion"][0]["content"])
    return right / len(held_out)


random.seed(0)
training, held_out = rows(240), rows(40)
# One small tile a picture instead of seventeen large ones, so that a CPU needs minutes.
processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, max_image_size={"longest_edge": 256})
processor.image_seq_len = 16
with tempfile.TemporaryDirectory() as folder:
    args = SFTConfig(folder, num_train_epochs=1, learning_rate=1e-4, freeze_vision_tower=True, save_strategy="no")
    trainer = SFTTrainer(MODEL, args, train_dataset=training, processing_class=processor)
    before = accuracy(trainer.model, processor, held_out)
    trainer.train()
    print(f"Held-out accuracy: {before:.0%} before, {accuracy(trainer.model, processor, held_out):.0%} after")
