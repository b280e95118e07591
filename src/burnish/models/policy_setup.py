"""What a run settles about its model before any weights are read."""

import torch
from torch import nn

from burnish.config.language_model import LanguageModelConfig
from burnish.data.images import ImageTokenizer
from burnish.data.tokenization import ProcessingClass
from burnish.distributed import build_mesh, run_on_main
from burnish.models import loading
from burnish.models.loading import ModelSource
from burnish.models.precision import may_default_to_fp16
from burnish.models.tokenizer import configure_tokenizer
from burnish.utils import InputError, logger
from burnish.utils.hardware import compute_dtype, find_device


class PolicySetup:
    """All that needs no weights: checks, device, precision, mesh and tokenizer. With it, bad data is found early."""

    def __init__(self, source: ModelSource, processor: ProcessingClass | None, args: LanguageModelConfig) -> None:
        init_kwargs = args.model_init_kwargs or {}
        if isinstance(source, nn.Module) and init_kwargs:
            if init_kwargs.get("quantization_config") is not None:
                raise InputError("quantization_config needs a model's name, not a loaded model.")
            logger.warning("model_init_kwargs has no effect on a model that is already loaded.")
            init_kwargs = {}
        self.source, self.args, self.name = source, args, loading.model_name(source)
        self.device = find_device(args.use_cpu)
        # The config holds the choice, so that all who read it agree. Another trainer with that config chooses anew.
        if vars(args).pop("_defaults_to_fp16", False):
            args.fp16 = False
        self.tries_fp16 = run_on_main(lambda: may_default_to_fp16(args, self.device))
        if self.tries_fp16:
            args.fp16 = args._defaults_to_fp16 = True
        self.dtype = compute_dtype(self.device, args.bf16, args.fp16)
        self.mesh = build_mesh(args.layout(), self.device)
        options = {"trust_remote_code": args.trust_remote_code, **init_kwargs}
        is_sharded = self.mesh.devices is not None
        if is_sharded and (args.optimizer_kind in ("8-bit", "adafactor", "muon") or "quantization_config" in options):
            raise InputError(
                "Quantized weights, 8-bit moments, Adafactor and Muon cannot be sharded by fsdp or tp_size."
            )
        if is_sharded and args.merge_adapter and isinstance(source, nn.Module):
            raise InputError("merge_adapter reads a sharded model's base again, so give the model by name.")
        if args.fsdp and self.mesh.shards.size == 1:
            logger.warning("fsdp has no other processes to shard over. Use --num_processes or torchrun.")
        if args.neftune_noise_alpha:
            logger.info("NEFTune gives each sequence its own noise, so packed sequences share no prefixes.")
        self._given_options = options
        self.options = loading.with_quantization(options, self.device, self.dtype)
        self.is_tokenizer_given = processor is not None
        if processor is None:
            processor = loading.load_processor(source, self.options) or loading.load_tokenizer(source, self.options)
        self.processing_class = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        takes_images = processor is not self.tokenizer and hasattr(processor, "image_token")
        self.image_tokenizer = ImageTokenizer(processor) if takes_images else None
        self.tokenizer.chat_template = processor.chat_template or self.tokenizer.chat_template
        self.new_tokens = configure_tokenizer(self.tokenizer, args)
        processor.chat_template = self.tokenizer.chat_template

    def fall_back_to_fp32(self) -> None:
        """Undo the default of fp16."""
        self.tries_fp16 = self.args.fp16 = self.args._defaults_to_fp16 = False
        self.dtype = torch.float32
        self.options = loading.with_quantization(self._given_options, self.device, self.dtype)
