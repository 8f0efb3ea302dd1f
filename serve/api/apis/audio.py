"""Describes OpenAI's speech routes, whose body is a form with the audio file."""

from serve.api.apis.api import Api


class Audio(Api):
    operations = {
        "/v1/audio/transcriptions": "transcription",
        "/v1/audio/translations": "translation",
    }
    max_body_bytes = 26 << 20  # vLLM and OpenAI take a file of 25 MiB
    has_form = True
    uses_tokens = False  # its usage is in seconds of audio
