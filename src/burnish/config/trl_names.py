"""The names in `trl.__all__` that burnish lacks, each with the nearest thing that works."""

_ASYNCHRONOUS = "GRPOTrainer samples and trains in turn."
LEFT_OUT = {
    "AsyncGRPOConfig": _ASYNCHRONOUS,
    "AsyncGRPOTrainer": _ASYNCHRONOUS,
    "add_response_schema": "No trainer parses tool calls from samples.",
    "get_training_chat_template": "Keep the model's own template, with which assistant_only_loss works as it is.",
    "WeaveCallback": "Use report_to='wandb' with LogCompletionsCallback.",
}
