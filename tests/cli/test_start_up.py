"""Commands that run no model load none of the libraries that take seconds."""

import json
import shlex
import subprocess
import sys

# One process runs them all, and says after each which of those libraries it has loaded so far.
SCRIPT = """
import json, sys
from pathlib import Path
from fedsmear.cli.main import main
from fedsmear.protocol.cards import FederationFile, LabCard

SLOW = {"torch", "timm", "opacus", "flwr", "sklearn", "scipy.stats", "matplotlib", "starlette"}
FILES = {"CARD": (LabCard, "lab/card.json"), "FEDERATION": (FederationFile, "coordinator/federation.json")}
found = []
for words in json.loads(sys.argv[1]):
    if words[-1] in FILES:
        kind, file = FILES[words.pop()]
        words += [file, "--fingerprint", kind.read(Path(file)).fingerprint]
    status = main(words + ["--home", words[0]] * (words[0] in ("lab", "coordinator")))
    found.append([status, sorted(SLOW & set(sys.modules))])
import fedsmear.console.coordinator, fedsmear.console.lab, fedsmear.server.deploy.queue
assert "torch" not in sys.modules, "a console or the running coordinator loads torch"
print(json.dumps(found))
"""
WORKING = """
settings preset=private
data synthetic cells --patients 12
lab init --name A --data cells --dp optional
coordinator init --address 127.0.0.1:1
coordinator add-lab CARD
lab join FEDERATION
lab status
lab data --patients
lab patient C3
lab withdraw C3 --yes
lab policy
lab policy require_dp=yes
lab studies
lab decisions
lab log
lab keep Parasitized/C0_synthetic_cell_0.png
lab corrections
lab undo
lab models
lab pages
lab purge
lab renew --yes
coordinator status
coordinator studies
coordinator data
coordinator renew
coordinator revoke A
"""
# These find nothing to act on, but only after they have loaded what they need.
REFUSED = """
lab approve 0123456789ab
lab decline 0123456789ab --reason no
lab leave 0123456789abcdef
lab form 1
lab stop
coordinator cancel 1
coordinator resume 1
coordinator stop
"""


def loaded_by(commands, folder):
    """Each command's exit status, and the slow libraries that are loaded once it has ended."""
    words = [sys.executable, "-c", SCRIPT, json.dumps([*map(shlex.split, commands)])]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(commands, json.loads(done.stdout.splitlines()[-1]), strict=True))


def test_commands_that_run_no_network_load_nothing_slow(run, tmp_path):
    expected = {
        line: [status, []] for status, text in enumerate((WORKING, REFUSED)) for line in text.strip().split("\n")
    }
    expected[shlex.join(["tables", str(run), "--out", "tables"])] = [0, ["matplotlib"]]
    assert loaded_by([*expected], tmp_path) == expected


def test_predict_loads_only_the_parts_of_scipy_that_it_uses(run, smears, tmp_path):
    script = "import sys; from fedsmear.cli.main import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    words = ["predict", run / "model", smears, "--out", tmp_path / "cells.csv"]
    loaded = subprocess.check_output([sys.executable, "-c", script, *words], text=True).splitlines()[-1].split()
    assert "scipy.ndimage" in loaded
    assert not {"scipy.optimize", "scipy.sparse", "scipy.fft", "scipy.stats", "fedsmear.configs.schema"} & set(loaded)
