"""With a root, nothing outside it is read."""

import os

import pytest

import draftgram as dg
from draftgram.corpus import paths
from tests.corpus.file_tools import read_texts, write


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "root-sibling/secret.txt", "secret")
    write(tmp_path / "root/docs/a.txt", "a")
    return tmp_path / "root"


def test_paths_and_links_inside_the_root_work(root):
    (root / "link").symlink_to("docs/a.txt")
    (alias := root.with_name("alias")).symlink_to(root)
    for path in ("docs", "docs/../link", root / "docs/a.txt", "."):
        assert read_texts(path, root=alias) == ["a"]


def test_nothing_outside_the_root_is_read(root):
    outside = root.with_name("root-sibling")
    (root / "docs/b.txt").symlink_to(outside / "secret.txt")
    (root / "out").symlink_to(outside)
    for path in ("../root-sibling", outside / "secret.txt", "../absent", "out/secret.txt", "docs"):
        with pytest.raises(dg.CorpusError, match="outside the root"):
            read_texts(path, root=root)
    with pytest.raises(dg.CorpusError, match="not a valid path"):
        read_texts("a\0", root=root)


def test_a_looping_link_does_not_hide_one_that_leads_outside(root):
    (root / "loop").symlink_to("loop")
    (root / "out").symlink_to(root.with_name("root-sibling"))
    for path in ("loop/../out", "loop/../out/secret.txt", "loop/../out/absent.txt"):
        with pytest.raises(dg.CorpusError, match="outside the root"):
            paths.locate(path, root)


def test_a_link_made_after_the_check_is_not_followed(root, monkeypatch):
    (root / "out").symlink_to(root.with_name("root-sibling"))
    monkeypatch.setattr(paths, "locate", lambda path, root: root / path)
    with pytest.raises(dg.CorpusError, match="links"), paths.open_file("out/secret.txt", root):
        pass


def test_a_pipe_under_the_root_does_not_hang(root):
    os.mkfifo(root / "pipe")
    with pytest.raises(dg.CorpusError, match="not a regular file"):
        read_texts("pipe", root=root)
