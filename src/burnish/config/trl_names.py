"""The names in `trl.__all__` that burnish lacks, each with the nearest thing that works."""

LEFT_OUT = {
    "get_training_chat_template": "Keep the model's own template, with which assistant_only_loss works as it is.",
    "WeaveCallback": "Use report_to='wandb' with LogCompletionsCallback.",
}
