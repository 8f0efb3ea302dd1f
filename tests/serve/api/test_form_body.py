"""Tests reading and editing multipart forms, which httpx writes and a mail parser reads back."""

import email

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.api.errors import ApiError
from serve.api.form_body import MAX_PARTS, FormBody


def form(fields, file=b"RIFF"):
    request = httpx.Request("POST", "http://x", data=fields, files={"file": ("a.wav", file)})
    return request.read(), request.headers["content-type"]


@given(st.lists(st.sampled_from([b"\r\n", b"--", b'name="model"', b"\0\xff", b"}"])).map(b"".join))
def test_an_edit_changes_its_fields_and_no_byte_of_the_file(file):
    data, content_type = form({"model": "ns/whisper", "language": "sv", "priority": "-1"}, file)
    body = FormBody(data, content_type)
    assert (body.get("model"), body.get("absent")) == ("ns/whisper", None)
    edited = body.edit({"model": "whisper"}, without=["priority"])
    message = email.message_from_bytes(f"content-type: {content_type}\r\n\r\n".encode() + edited)
    parts = {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True)
        for part in message.get_payload()
    }
    assert parts == {"model": b"whisper", "language": b"sv", "file": file}


def test_a_form_that_is_cut_anywhere_is_refused():
    data, content_type = form({"model": "whisper"})
    for length in range(len(data) - len(b"\r\n")):
        with pytest.raises(ApiError, match="malformed or cut short"):
            FormBody(data[:length], content_type)


def test_json_and_very_many_parts_are_refused():
    with pytest.raises(ApiError, match="takes multipart/form-data"):
        FormBody(b"{}", "application/json")
    with pytest.raises(ApiError, match="semicolons"):
        FormBody(*form({";" * 1000: ""}))
    with pytest.raises(ApiError, match="over 100 parts"):
        FormBody(*form({str(number): "" for number in range(MAX_PARTS)}))
