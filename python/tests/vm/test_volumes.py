import pytest

from forkd import ConflictError, GuestFileNotFoundError, NotFoundError

pytestmark = pytest.mark.usefixtures("daemon")


def test_a_volume_needs_no_sandbox(api, tmp_path):
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent" / "a.txt").write_text("text")
    volume = api.Volume.create("first")
    volume.files.upload(tmp_path / "sent", "in")
    copy = volume.clone("second")
    volume.files.write("in/a.txt", "changed")

    assert copy.files.read("/in/a.txt") == "text"
    assert (volume.files.download("in", tmp_path / "back") / "a.txt").read_text() == "changed"
    assert [each.name for each in api.Volume.list()] == ["first", "second"]
    assert api.Volume.create("first", exist_ok=True).info().size_bytes == 4 * 4096
    with pytest.raises(ConflictError):
        api.Volume.create("first")
    with pytest.raises(GuestFileNotFoundError):
        volume.files.read("missing")

    volume.delete()
    copy.delete()
    with pytest.raises(NotFoundError, match="volume first not found"):
        volume.files.exists("in")
