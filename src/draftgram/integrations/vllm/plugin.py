"""The entry point, which vLLM calls in each of its processes, whether or not it will draft."""

import re
import sys

METHOD = "draftgram"
SUPPORTED_VERSION = "0.35"

_ASKED_FOR = re.compile(rf"""method["']?\s*[:= ]\s*["']?{METHOD}\b""")


def register() -> None:
    """Registers a name. vLLM imports what it stands for only if that method is chosen."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method(METHOD, f"{__package__}.config.DraftgramConfig")
    except Exception:
        # Another release. It would say only that the method is unknown.
        if _ASKED_FOR.search(" ".join(sys.argv[1:])):
            check_version()
            raise


def check_version() -> None:
    import vllm

    from draftgram.kernels.errors import BackendError

    if not vllm.__version__.startswith(f"{SUPPORTED_VERSION}."):
        raise BackendError(
            f"draftgram supports vLLM {SUPPORTED_VERSION}, and this is {vllm.__version__}"
        )
