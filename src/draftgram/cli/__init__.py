"""The `draftgram` command."""
