"""What `check` says of the gateway's file of keys and its certificate."""

import pytest

from tests.support.faulty_engine import make_certificate
from tidegate.controller.config.gateway_access import access_problems, read_keys
from tidegate.controller.config.schema import Gateway

TLS = {"cert_file": "cert.pem", "key_file": "key.pem"}


def problems(folder, **settings):
    return "\n".join(access_problems(Gateway(**settings), folder))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_the_text_that_was_typed_however_the_file_was_saved(tmp_path, encoding):
    (tmp_path / "keys").write_text('# the team\r\nci: 0123\r\nlaptop: " *no# "\r\n7: 1e3  # old\r\n', encoding)
    assert read_keys(tmp_path / "keys") == {"ci": "0123", "laptop": "*no#", "7": "1e3"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is empty"),
        ("ci:", "the key of ci is empty"),
        ('ci: " "', "the key of ci is empty"),
        ("ci:hush-1", "not a map"),
        ("- hush-1", "not a map"),
        ("{ci:hush-1}", "entry 1"),
        ("ci: [hush-1]", "not one word"),
        ("ci: Bearer hush-1", "not one word"),
        ("ci: hush\N{EN DASH}1", "not one word"),
        ("ci: ${hush}", "names a variable"),
        ("a: b\nci: *hush-1", "line 2: it is not valid YAML"),
        ("ci: !hush-1 x", "line 1"),
        ("ci: hush-1\nci: hush-2", "lines 1 and 2: a name stands twice"),
    ],
)
def test_a_bad_file_of_keys_is_refused_with_its_cause_and_no_key(tmp_path, text, expected):
    (tmp_path / "keys").write_text(text)
    message = problems(tmp_path, api_keys_file="keys")
    assert (
        message.startswith("gateway.api_keys_file: ")
        and expected in message
        and "hush" not in message.replace(str(tmp_path), "")
    )


def test_missing_files_and_a_key_of_another_certificate_are_refused(tmp_path):
    assert problems(tmp_path, api_keys_file="keys", tls=TLS).count("No such file") == 2
    make_certificate(tmp_path)
    assert problems(tmp_path, tls=TLS) == ""
    (tmp_path / "key.pem").rename(tmp_path / "old.pem")
    make_certificate(tmp_path)
    assert "not a PEM certificate and its" in problems(tmp_path, tls=TLS | {"key_file": "old.pem"})


@pytest.mark.parametrize("setting", [{"api_keys_file": "keys"}, {"tls": TLS}])
def test_neither_is_taken_with_the_gateway_off(tmp_path, setting):
    assert "needs the gateway" in problems(tmp_path, enabled=False, **setting)
