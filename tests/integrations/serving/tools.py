from draftgram.integrations.serving.drafting import Drafting
from draftgram.integrations.serving.options import Options


def make_drafting(device, vocab_size, slots, nodes, *, tokenizer=None, **options):
    """A small serving core that drafts chains."""
    return Drafting(
        Options(**{"history_bytes": 1 << 20} | options),
        vocab_size=vocab_size,
        max_requests=slots,
        max_context=256,
        max_nodes=nodes,
        chain=True,
        device=device,
        tokenizer=tokenizer,
    )
