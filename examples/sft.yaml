# burnish sft --config examples/sft.yaml --dataset_name rows.jsonl
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: tuned
use_peft: true
lora_target_modules: all-linear
merge_adapter: true
learning_rate: 2e-4
batch_size: 8
num_train_epochs: 1
eval_fraction: 0.05
memory_budget: 4GB
