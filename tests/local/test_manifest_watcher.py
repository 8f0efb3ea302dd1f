from headrace.local.manifest_watcher import ManifestWatcher
from tests.testbed.product import manifest, write


def test_a_service_that_moves_to_another_file_stays(tmp_path):
    old = write(tmp_path / "a.yaml", manifest())
    watcher = ManifestWatcher([tmp_path])
    for change in (lambda: write(tmp_path / "b.yaml", manifest()), old.unlink):
        change()
        assert [watcher.poll() for _ in range(3)] == [False] * 3
    assert [service.name for service in watcher.services] == ["demo"]
