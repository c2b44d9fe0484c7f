"""What has passed between a drafter and its store."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Tally:
    """Written by the exchange's thread alone."""

    sent_tokens: int = 0
    dropped_outgoing_tokens: int = 0
    dropped_incoming_tokens: int = 0
    damaged_records: int = 0
    errors: int = 0
