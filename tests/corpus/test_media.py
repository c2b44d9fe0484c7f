import hashlib

import numpy as np
import pytest
import torch

import draftgram as dg

# SHA-256 of b"abc" starts with these eight bytes.
ABC_HASH = "ba7816bf8f01cfea"
ABC_PAD = 1_000_000 + 0x0F01CFEA


def test_content_is_hashed_as_raw_bytes(device):
    array = np.frombuffer(b"a.b.c.", np.uint8)[::2]
    items = [b"abc", bytearray(b"abc"), memoryview(b"abc"), array, torch.tensor(array).to(device)]
    assert dg.media_pad_values(items) == [ABC_PAD] * 5


def test_tensors_of_any_dtype_and_layout_equal_their_bytes():
    ones = torch.ones(1, dtype=torch.bfloat16, requires_grad=True).expand(2)
    matrix = torch.arange(4, dtype=torch.uint8).reshape(2, 2).T
    tensors = [ones, matrix, matrix.numpy(), torch.tensor(True), torch.ones(0)]
    raw = [b"\x80\x3f" * 2, b"\0\2\1\3", b"\0\2\1\3", b"\1", b""]
    assert dg.media_pad_values(tensors) == dg.media_pad_values(raw)
    assert len(set(dg.media_pad_values(raw))) == 4


def test_the_wide_scheme_gives_four_ids():
    digest = hashlib.sha256(b"sglang-mm-wide-pad-v1" + bytes.fromhex(ABC_HASH)).hexdigest()
    words = [int(digest[start : start + 16], 16) for start in range(0, 64, 16)]
    expected = [tuple(1_000_000 + (word & 2**62 - 1) for word in words)]
    assert dg.media_pad_values([b"abc"], scheme="wide") == expected
    assert dg.media_pad_values([None], [ABC_HASH], "wide") == expected


def test_every_bit_of_a_long_hash_counts_in_the_wide_scheme():
    first, second = dg.media_pad_values([None] * 2, ["1" + "0" * 63, "2" + "0" * 63], "wide")
    assert first != second


@pytest.mark.filterwarnings("error")
def test_a_callers_hash_is_used_and_the_content_left_alone():
    hashes = ["ff", "0xFF", ABC_HASH.upper(), "1" * 48 + ABC_HASH, None]
    pads = dg.media_pad_values([object()] * 4 + [b"abc"], hashes)
    assert pads == [1_000_255, 1_000_255, ABC_PAD, ABC_PAD, ABC_PAD]


@pytest.mark.parametrize("hashes", [[], ["ff"], ["ff"] * 3, "ff", 7])
def test_a_list_of_the_wrong_length_is_ignored(hashes):
    with pytest.warns(UserWarning, match="one entry per item"):
        assert dg.media_pad_values([b"abc"] * 2, hashes) == [ABC_PAD] * 2


@pytest.mark.parametrize("entry", ["", "0x", "xyz", "-1", "f_f", "\u0661", 255, b"ff", ["ff"]])
def test_a_malformed_entry_falls_back_alone(entry):
    with pytest.warns(UserWarning, match=r"mm_hashes\[1\]"):
        assert dg.media_pad_values([b"abc"] * 2, ["ff", entry]) == [1_000_255, ABC_PAD]


def test_a_batch_takes_one_list_per_request():
    batch = [[b"abc"], [], [b"abc", b"abc"]]
    hashed = [[ABC_PAD], [], [ABC_PAD] * 2]
    assert dg.media_pad_values(batch) == hashed
    assert dg.media_pad_values(batch, [["ff"], [], None]) == [[1_000_255], *hashed[1:]]
    with pytest.warns(UserWarning, match="per item"):
        assert dg.media_pad_values(batch, [["ff"], [], ["ff"]]) == [[1_000_255], *hashed[1:]]
    with pytest.warns(UserWarning, match="per request"):
        assert dg.media_pad_values(batch, [["ff"]]) == hashed


@pytest.mark.parametrize(
    ("items", "scheme", "cause"),
    [
        ([b""], "huge", "scheme"),
        (b"abc", "narrow", "must be a list"),
        ([b"", [b""]], "narrow", "mix"),
        (["photo.png"], "narrow", "not str"),
        ([np.array([object()])], "narrow", "numeric array"),
    ],
)
def test_bad_arguments_are_named(items, scheme, cause):
    with pytest.raises(dg.InputError, match=cause):
        dg.media_pad_values(items, scheme=scheme)


@pytest.mark.parametrize("scheme", ["narrow", "wide"])
def test_the_same_image_matches_and_is_never_drafted(device, scheme):
    cat, dog = (np.resize(p, 8).tolist() for p in dg.media_pad_values([b"c", b"d"], None, scheme))
    drafter = dg.Drafter(50, max_requests=3, max_context=64, device=device)
    drafter.corpora.add("captions", [[1, *cat, 2, 10], [1, *dog, 2, 20]] * 2)
    for slot, prompt in enumerate([[1, *cat, 2], [1, *dog, 2], [1, *cat[:4]]]):
        drafter.add_request(slot, prompt)
    tree = drafter.propose(torch.arange(3, device=device))
    for row, caption in enumerate([10, 20]):
        assert {10, 20} & set(tree.tokens[row][tree.parents[row] == 0].tolist()) == {caption}
    assert tree.tokens[:, 1:].max() < 50
    drafter.close()
