import json
from pathlib import Path

import certifi
import pytest

from forkd import DaemonConnectionError, Sandbox
from forkd._route import _route_for
from support import PATIENCE_SECS, run


@pytest.mark.slow
def test_calls_and_streams_over_tls(api, prepared_data_directory, monkeypatch, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    flags = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run("openssl", "req", *flags.split(), "-out", cert, "-keyout", key)
    settings = prepared_data_directory | {"FORKD_TLS_CERT": str(cert), "FORKD_TLS_KEY": str(key)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)

    with Sandbox("python") as local:  # starts the daemon, and trusts no certificate
        url = json.loads(Path(settings["FORKD_DATA_DIR"], "daemon.json").read_text())["tls_url"]
        with pytest.raises(DaemonConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            api.Sandbox.connect(local.id, url=url)
        with monkeypatch.context() as company:
            # Stands in for the system's store, which httpx alone would pass over for the file.
            name = run("openssl", "x509", "-hash", "-noout", "-in", cert).stdout.strip()
            (tmp_path / f"{name}.0").symlink_to(cert)
            company.setenv("SSL_CERT_DIR", str(tmp_path))
            company.setenv("SSL_CERT_FILE", certifi.where())
            _route_for.cache_clear()
            assert api.Sandbox.connect(local.id, url=url).id == local.id
        monkeypatch.setenv("FORKD_CA_CERT", str(cert))
        remote = api.Sandbox.connect(local.id, url=url, timeout=PATIENCE_SECS)
        assert remote.eval("6 * 7") == "42"
        cat, text = remote.commands.start("cat"), "in and out\n" * 20_000
        cat.send(text)
        cat.close_stdin()
        assert cat.wait().stdout == text
        with remote.fork(1, disk_iops=500) as (child,):
            assert child.info().disk_iops == 500
