"""The functions of `trl.import_utils` with which scripts ask whether a package is installed."""

from functools import partial

from transformers.utils.versions import require_version


def _is_available(package: str, min_version: str | None = None) -> bool:
    try:
        require_version(f"{package}>={min_version}" if min_version else package)
    except ImportError:
        return False
    return True


is_aiohttp_available = partial(_is_available, "aiohttp")
is_deepspeed_available = partial(_is_available, "deepspeed")
is_jmespath_available = partial(_is_available, "jmespath")
is_liger_kernel_available = partial(_is_available, "liger-kernel")
is_math_verify_available = partial(_is_available, "math-verify")
is_mergekit_available = partial(_is_available, "mergekit")
is_openreward_available = partial(_is_available, "openreward")
is_requests_available = partial(_is_available, "requests")
is_vllm_available = partial(_is_available, "vllm")
is_weave_available = partial(_is_available, "weave")
