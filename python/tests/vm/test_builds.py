import hashlib
import io
import json
import os
import tarfile
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import forkd
from forkd import Sandbox, Snapshot

pytestmark = pytest.mark.usefixtures("daemon")

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
AUTH = {"username": "me", "password": "sesame"}


def test_the_same_inputs_are_built_once(api, tmp_path):
    source, log = tmp_path / "a.txt", []

    def build():
        log.clear()
        steps = [{source: "/srv/b.txt"}, "echo step-$((6 * 7)); cat /srv/b.txt >/stamp"]
        snapshot = api.Snapshot.build("app", from_="python", steps=steps, on_log=log.append)
        return snapshot, "step-42" in "".join(log)

    source.write_text("one")
    _, first_ran = build()
    os.utime(source, (1, 1))
    _, same_ran = build()
    source.write_text("two")
    snapshot, changed_ran = build()
    assert (first_ran, same_ran, changed_ran) == (True, False, True)
    with api.Sandbox(snapshot) as sb:
        assert sb.files.read("/stamp") == "two"
    with pytest.raises(forkd.InvalidRequestError, match="exit 7"):
        api.Snapshot.build("broken", from_=snapshot.tag, run="exit 7")
    assert {each.tag for each in api.Snapshot.list()} == {"app", "python"}
    snapshot.delete(force=True)
    with pytest.raises(forkd.NotFoundError):
        api.Snapshot.get("app")


@pytest.fixture
def layout(tmp_path):
    """An OCI image that holds one file."""
    directory = tmp_path / "layout"
    (directory / "blobs/sha256").mkdir(parents=True)

    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (directory / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    with io.BytesIO() as content:
        with tarfile.open(fileobj=content, mode="w") as tar:
            header = tarfile.TarInfo("greeting")
            header.size = 5
            tar.addfile(header, io.BytesIO(b"hello"))
        layer = blob("application/vnd.oci.image.layer.v1.tar", content.getvalue())
    rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
    platform = {"os": "linux", "architecture": "amd64", "rootfs": rootfs}
    config = blob("application/vnd.oci.image.config.v1+json", platform)
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer]}
    index = {"schemaVersion": 2, "manifests": [blob(MANIFEST_TYPE, manifest)]}
    (directory / "index.json").write_text(json.dumps(index))
    (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return directory


@pytest.fixture
def registry(layout):
    """The address of a registry on loopback that serves the layout, and wants a password."""
    latest = json.loads((layout / "index.json").read_text())["manifests"][0]["digest"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == f"Basic {b64encode(b'me:sesame').decode()}"
            digest = self.path.rpartition("/")[2].replace("latest", latest)
            blob = layout / "blobs" / digest.replace(":", "/")
            content = blob.read_bytes() if is_known and digest else b""
            self.send_response(200 if is_known else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", MANIFEST_TYPE)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_an_image_from_a_directory_and_from_a_registry(layout, registry):
    with pytest.raises(forkd.ControllerError, match="credentials"):
        Snapshot.build("pulled", image=f"{registry}/app")
    pulled = Snapshot.build("pulled", image=f"{registry}/app", registry_auth=AUTH)
    for snapshot in (pulled, Snapshot.build("uploaded", image=layout)):
        with Sandbox(snapshot) as sb:
            assert sb.files.read("/greeting") == "hello"


def test_an_ignored_file_is_not_in_the_snapshot(tmp_path):
    for name, text in {".dockerignore": ".env\n", ".env": "KEY=1", "main.py": ""}.items():
        (tmp_path / name).write_text(text)
    with Sandbox(Snapshot.build("app", from_="python", copy={tmp_path: "/srv"})) as sb:
        assert [each.name for each in sb.files.list("/srv")] == [".dockerignore", "main.py"]


@pytest.mark.slow
def test_a_dockerfile_at_two_sizes(tmp_path, layout):
    dockerfile = """FROM base
ARG WORD
COPY --from=greeter /greeting /srv/
COPY . /srv/
RUN --mount=type=secret,id=key echo $WORD $(wc -c </run/secrets/key) >/srv/built
WORKDIR /srv
"""
    (tmp_path / "Dockerfile").write_text(dockerfile, encoding="utf-16", newline="\r\n")
    (tmp_path / ".dockerignore").write_text("*\n!main.py\n")
    (tmp_path / "main.py").touch()
    snapshot = Snapshot.build(
        "app",
        dockerfile=tmp_path / "Dockerfile",
        build_args={"WORD": "given"},
        build_contexts={"base": "snapshot://python", "greeter": f"oci-layout://{layout}"},
        secrets={"key": "sesame"},
    )
    with Sandbox(snapshot, vcpus=2) as sb:
        found = sb.commands.run("echo *; cat built; nproc").stdout
        assert found == "built greeting main.py\ngiven 6\n2\n"
        assert 'no service "db"' in sb.commands.run("true", service="db").stderr
        with pytest.raises(forkd.ControllerError, match='no service "db"'):
            sb.files.read("/srv/built", service="db")
