"""Grammars: compiled in worker processes, matched on the host while decoding."""
