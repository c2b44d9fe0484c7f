"""SGLang's requests, as the serving core takes them."""

from __future__ import annotations

from typing import Any

from draftgram.integrations.serving.drafting import Drafting
from draftgram.integrations.serving.requests import Tenant
from draftgram.integrations.sglang.ngram_corpus import known_or_placeholder


def add_request(drafting: Drafting, slot: int, req: Any) -> None:
    # SGLang appends the LoRA adapter's id to `extra_key`.
    tenant = Tenant(req._user_cache_salt, (req.extra_key,) if req.extra_key else ())
    prompt = known_or_placeholder(req.origin_input_ids)
    drafting.add(slot, prompt, req.output_ids, tenant, req.sampling_params.custom_params)
