import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fedsmear.cli.main import main
from fedsmear.data.fetch import PUBLIC_SETS, PublicSet
from tests.helpers import files_in


@pytest.fixture
def address(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "cells.zip", "w") as archive:
        for name in ("Parasitized/a.png", "Uninfected/b.png", "Uninfected/Thumbs.db", "cell_images/Uninfected/b.png"):
            archive.writestr(f"cell_images/{name}", name[-5:])
        archive.writestr("../outside.png", "")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/cells.zip"
    digest = hashlib.sha256((tmp_path / "cells.zip").read_bytes()).hexdigest()
    monkeypatch.setitem(PUBLIC_SETS, "nih-cells", PublicSet(url, digest, 10**6, "a test"))
    yield url
    server.shutdown()
    server.server_close()


def test_fetch_unpacks_class_folders_once(tmp_path, address, capsys):
    assert main(["data", "fetch", "nih-cells", str(tmp_path / "new/cells")]) == 0
    unpacked = {path.as_posix(): content for path, content in files_in(tmp_path / "new").items()}
    assert unpacked == {"cells/Parasitized/a.png": b"a.png", "cells/Uninfected/b.png": b"b.png"}
    assert main(["data", "fetch", "nih-cells", str(tmp_path / "new/cells")]) == 1
    assert "not an empty" in capsys.readouterr().err


@pytest.mark.parametrize(("file", "message"), [("other.zip", "SHA-256"), ("absent.zip", "404")])
def test_a_wrong_download_leaves_nothing(tmp_path, address, capsys, file, message):
    (tmp_path / "other.zip").write_bytes(b"something else")
    mirror = address.replace("cells.zip", file)
    assert main(["data", "fetch", "nih-cells", str(tmp_path / "new/cells"), "--mirror", mirror]) == 1
    assert message in capsys.readouterr().err
    assert not list((tmp_path / "new").iterdir())
