"""Every error that draftgram raises on purpose."""


class DraftgramError(Exception):
    """The base of all draftgram errors."""


class InputError(DraftgramError, ValueError):
    """An argument is wrong. Nothing was changed."""


class BackendError(DraftgramError, RuntimeError):
    """A back end is missing something, or a kernel did not build."""


class CorpusError(DraftgramError):
    """A corpus could not be read, added, replaced or removed. The others are untouched."""


class GrammarError(DraftgramError):
    """A grammar is malformed, too large, too slow to compile, or cannot be enforced."""
