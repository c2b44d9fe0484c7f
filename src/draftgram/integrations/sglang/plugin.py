"""The entry point, which SGLang calls in each of its processes."""

import os


def register() -> None:
    """Does nothing unless DRAFTGRAM_SGLANG is set."""
    if os.environ.get("DRAFTGRAM_SGLANG", "0") in ("", "0"):
        return
    try:
        from draftgram.integrations.sglang.hooks import install

        install()
    except Exception as error:
        # SGLang would log any Exception, and go on to serve with its own drafter.
        raise SystemExit(f"draftgram cannot run in this SGLang: {error}") from error
