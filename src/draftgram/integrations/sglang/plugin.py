"""The entry point, which SGLang calls in each of its processes."""

import os

SWITCH = "DRAFTGRAM_SGLANG"
"""Also the start of the options' names."""


def register() -> None:
    """Does nothing unless DRAFTGRAM_SGLANG is set."""
    if (value := os.environ.get(SWITCH, "0")) in ("", "0"):
        return
    try:
        if value != "1":
            raise ValueError(f"{SWITCH} must be 0 or 1, not {value!r}")
        from draftgram.integrations.sglang.hooks import install

        install()
    except Exception as error:
        # SGLang would log any Exception, and go on to serve with its own drafter.
        raise SystemExit(f"draftgram cannot run in this SGLang: {error}") from error
