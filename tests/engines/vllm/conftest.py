import pytest

from tests.engines.vllm.serving import generate_all, serve


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The answers of a server that has the package installed, and has not asked for it."""
    with serve(tmp_path_factory.mktemp("plain")) as server:
        assert "draftgram is" not in server.log
        assert server.request("/v1/list_external_corpora")[0] == 404
        return generate_all(server)
