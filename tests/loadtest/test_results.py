from loadtest.results import load_run


def test_a_version_1_record_file_is_read(tmp_path):
    (tmp_path / "r").write_text(
        '{"type": "run", "version": 1, "label": "a", "duration_s": 2, "target": 5, '
        '"interrupted": false}\n'
        '{"type": "request", "at_s": 0, "prompt_tokens": 3, "output_tokens": 2, '
        '"first_token_s": 0.5, "total_s": 1, "failure": "", "lag_s": 0}\n'
        '{"type": "sample", "at_s": 0, "ready": 1, "replicas": 1, "desired": 1, "running": 0, '
        '"queued": 0, "reason": ""}\n'
    )
    run = load_run(tmp_path / "r")
    assert (run.outcomes[0].per_token_s, run.samples[0].ready) == (0.5, 1)
