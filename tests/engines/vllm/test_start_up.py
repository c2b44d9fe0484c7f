"""What draftgram cannot honour stops the server, with a message that names it."""

import pytest

from tests.engines.server import ServerExited
from tests.engines.vllm.serving import serve_drafting


def test_an_unknown_option_stops_the_server(tmp_path):
    with (
        pytest.raises(ServerExited, match=r"speculator_options\.depth is no option"),
        serve_drafting(tmp_path, options={"depth": 3}),
    ):
        pass
