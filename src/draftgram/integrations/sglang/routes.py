"""What draftgram adds to SGLang's HTTP server."""

from __future__ import annotations

import functools
import sys
from typing import Any

from draftgram.corpus.paths import open_file
from draftgram.integrations.reports import CorpusReport
from draftgram.integrations.sglang.chat import handle_chat
from draftgram.integrations.sglang.options import server_options
from draftgram.integrations.sglang.registry import apply_hooks
from draftgram.kernels.errors import CorpusError


class _AsNgram:
    """The speculative settings, as the corpus routes must see them to let a request through."""

    speculative_algorithm = "NGRAM"

    @property
    def speculative_ngram_external_corpus_max_tokens(self) -> int:
        return server_options().max_corpus_tokens


async def _add_under_root(add: Any, manager: Any, request: Any) -> Any:
    """Stands around `add_external_corpus`, which would read any file."""
    from sglang.srt.managers.io_struct import AddExternalCorpusReqOutput

    if (root := server_options().file_root) is None or request.file_path is None:
        return await add(manager, request)
    try:
        with open_file(request.file_path, root) as file:
            # SGLang opens the file by name, and this name cannot be made to lead elsewhere.
            request.file_path = f"/proc/self/fd/{file.fileno()}"
            return await add(manager, request)
    except CorpusError as error:
        return AddExternalCorpusReqOutput(success=False, message=str(error))


@functools.cache
def open_routes() -> None:
    """Opens the corpus routes beside any worker, takes predictions, and serves the metrics."""
    from sglang.srt.managers import tokenizer_control_mixin

    # That module reads the settings for the corpus routes alone.
    tokenizer_control_mixin.get_spec = _AsNgram
    routes = "managers.tokenizer_control_mixin.TokenizerControlMixin"
    apply_hooks(around={f"{routes}.add_external_corpus": _add_under_root})
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server is None:
        return
    chat = "entrypoints.openai.serving_chat.OpenAIServingChat"
    apply_hooks(around={f"{chat}.handle_request": handle_chat})
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    from draftgram.integrations.metrics import ReportCollector

    async def corpus_metrics() -> Any:
        """Gives draftgram's metrics in Prometheus's text format."""
        engines = await server._global_state.tokenizer_manager.get_internal_state()
        report = CorpusReport.combined(
            [CorpusReport.from_json(engine["draftgram"]["report"]) for engine in engines]
        )
        text = generate_latest(ReportCollector(lambda: report))
        return server.Response(text, media_type=CONTENT_TYPE_LATEST)

    server.app.get("/corpus_metrics", response_model=None)(corpus_metrics)
