import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidegate.controller.config.units import parse_address, parse_bytes, parse_tokens
from tidegate.workers.spec import Address


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((typed, 2 << 30) for typed in ("2GiB", "2 gib", "2Gi", "2g", "2G", 2147483648, "2_147_483_648", "2048MiB")),
        *((typed, 2 * 10**9) for typed in ("2 GB", "2gb", "2e9", "2,000,000,000", "2\u00a0GB", "2000000000 bytes")),
        ("1.5GiB", 3 << 29),
        ("0", 0),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_bytes(typed) == size


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("2", "give a unit"),
        ("0.9", "give a unit"),
        ("1,500 GB", "ambiguous"),
        ("1,5GiB", "ambiguous"),
        ("-1GiB", "not a size"),
        ("2 GiG", "not a size"),
        ("10%", "not a size"),
        (True, "not a size"),
        ("9e30", "too large"),
    ],
)
def test_a_doubtful_size_is_refused(typed, cause):
    with pytest.raises(ValueError, match=cause):
        parse_bytes(typed)


@pytest.mark.parametrize("typed", ["128k", "128K", "128k tokens", "131,072", "131 072", 131072, "0.125M", "131072.0"])
def test_token_counts_as_people_type_them(typed):
    assert parse_tokens(typed) == 131072


@pytest.mark.parametrize("typed", ["1.5", "32.000", "2GiB", "", "k"])
def test_a_doubtful_token_count_is_refused(typed):
    with pytest.raises(ValueError, match="tokens"):
        parse_tokens(typed)


@pytest.mark.parametrize(
    ("typed", "host"),
    [
        ("80", "127.0.0.1"),
        (":80", "127.0.0.1"),
        ("0.0.0.0:80", "0.0.0.0"),
        ("[::1]:80", "::1"),
        ("http://head:80/", "head"),
    ],
)
def test_addresses(typed, host):
    assert parse_address(typed) == Address(host, 80)


@pytest.mark.parametrize("typed", ["head", "head:0", "head:70000", "::1:80", "a b:80", "300.1.1.1:80"])
def test_a_bad_address_is_refused(typed):
    with pytest.raises(ValueError, match=r"is not|ambiguous"):
        parse_address(typed)


@given(st.text("0123456789.,_ eE+-kKmMgGiIbB", max_size=12))
def test_any_text_gives_a_count_or_a_plain_error(typed):
    for parse in (parse_bytes, parse_tokens):
        try:
            assert 0 <= parse(typed) < 1 << 63
        except ValueError as error:
            assert repr(typed) in str(error)
