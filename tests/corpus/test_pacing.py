from types import SimpleNamespace

from draftgram.corpus import pacing


def test_nested_loops_share_one_pause_a_stretch(monkeypatch):
    now, pauses = 0.0, []
    clock = SimpleNamespace(perf_counter=lambda: now, sleep=lambda _: pauses.append(now))
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "_stretch", pacing._Stretch())
    monkeypatch.setattr(pacing, "_STRETCH_SECONDS", 2.5)
    for step in pacing.paced(pacing.paced(range(1, 9))):
        now = step
    assert pauses == [1, 4, 7]
