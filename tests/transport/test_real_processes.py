"""One consortium's life, in order. Each test leaves it ready for the next."""

import json
import re
import shutil
import ssl
import time
from base64 import b64encode
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest
import safetensors.numpy
import xgboost
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.superlink.main import create_app
from flwr.supernode import node_auth_http_interceptor
from PIL import Image

import fedsmear
from fedsmear.client.deploy.home import LabHome
from fedsmear.client.deploy.serve import lab_of
from fedsmear.client.gate import Gate
from fedsmear.protocol.messages import Close, Join, Packet, pack
from fedsmear.report.publish import read_results
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.planning import StudySpec, open_study
from fedsmear.server.study import coordinate
from fedsmear.transport.channel import Channel
from fedsmear.transport.codec import to_records
from fedsmear.transport.embedded import EmbeddedGrid
from fedsmear.transport.superlink import auth, certificates, control
from fedsmear.transport.superlink.control import SuperLinkGrid
from fedsmear.transport.superlink.home import CoordinatorHome
from fedsmear.transport.supernode import LinkError, SuperNode, explain
from tests.helpers import TINY, TINY_DETECTOR, files_in

pytestmark = pytest.mark.slow

STUDY = [word for word in TINY if not word.startswith(("labs=", "backbones="))] + [
    "backbones=[test_resnet@4,test_resnet@2]"
]


def run_words(group, out, *extra):
    start = f"coordinator run preset={'private' if out == 'first' else 'malaria'}"
    return group.words("hub", start, *STUDY, *extra, **{"out=RUN": f"out={group.folder / out}"})


@contextmanager
def channel_of(group):
    with SuperLinkGrid(CoordinatorHome(group.folder / "hub")) as grid:
        yield Channel(grid), grid


def weights_of(run):
    return np.concatenate(
        [
            value.ravel()
            for file in sorted(run.glob("model/*.safetensors"))
            for _, value in sorted(safetensors.numpy.load_file(file).items())
        ]
    )


def waiting_at(group, name):
    """The page and the code of the study that waits for approval."""
    pattern = r"read (.+), then run `fedsmear lab approve (\w+)"
    page, code = group.until(lambda: re.search(pattern, group.do(name, "lab status"))).groups()
    return (group.folder / page).read_text(), code


def test_the_first_study_is_private(consortium):
    group = consortium
    study = group.spawn("study", run_words(group, "first", "privacy.epsilon=1", "privacy.head_rounds=2"))
    for name in group.labs:
        page, code = waiting_at(group, name)
        assert "Each patient is charged epsilon 1 " in page
        assert not any(entry["data"] for entry in LabHome(group.folder / name).store().releases.verified())
        group.do(name, "lab approve CODE\n", CODE=code)
    assert study.wait(240) == 0, group.log("study")
    assert "10 patients have spent up to epsilon 1 of 10" in group.do("Oslo", "lab status")


def test_an_approved_study_gives_the_embedded_model(consortium, tmp_path):
    group = consortium
    study = group.spawn("study", run_words(group, "run", "strategy=scaffold"))
    waiting = {name: waiting_at(group, name) for name in group.labs}
    shutil.copytree(group.folder / "run/checkpoint", tmp_path / "embedded/checkpoint")
    twins = [shutil.copytree(group.folder / name, tmp_path / name) for name in group.labs]
    for (name, (page, code)), twin in zip(waiting.items(), twins, strict=True):
        assert all(words in page for words in ("Budget: none", "mean gradient", "10 patients lose their bound"))
        for home in (group.folder / name, twin):
            group.type(*group.words(None, "lab approve CODE --give", "--home", home, CODE=code, N=10))
    assert study.wait(240) == 0, group.log("study")

    with EmbeddedGrid([Gate(lab_of(LabHome(twin))) for twin in twins]) as grid:
        coordinate(grid, tmp_path / "embedded")
    assert np.abs(weights_of(group.folder / "run") - weights_of(tmp_path / "embedded")).max() <= 2**-24

    results = read_results(group.folder / "run")
    assert results["privacy"]["secure_sums"] and results["fusion"]["validation"] == "counts"
    assert not any(results["test"]["labs"].values()) and not results["events"]
    this = json.loads((group.folder / "run/receipts.json").read_text())["study"]
    own = [group.folder / name / "results" / this for name in group.labs]
    assert all(files_in(folder / "model") == files_in(group.folder / "run/model") for folder in own)
    local = [
        json.loads((folder / "scores.json").read_text())["groups"].popitem()[1]["models"]["fused"]["confusion"]
        for folder in own
    ]
    assert np.sum(local, axis=0).tolist() == results["test"]["overall"]["models"]["fused"]["confusion"]


def test_the_release_log_matches_its_receipt_and_shows_tampering(consortium, tmp_path):
    group = consortium
    receipt = json.loads((group.folder / "run/receipts.json").read_text())["labs"]["Oslo"]
    printed = group.do("Oslo", "lab log", RECEIPT=receipt)
    assert len(re.findall(r" train, [\d,]+ bytes, no DP", printed)) == 4 and f"head is {receipt}" in printed
    assert all(entry["masked"] for entry in LabHome(group.folder / "Oslo").store().releases.verified() if entry["data"])
    copy = shutil.copytree(group.folder / "Oslo", tmp_path / "copy")
    for change, message in (
        ("number = (SELECT MAX(number) FROM entries)", "does not hold"),
        ("number = 3", "was changed"),
    ):
        with LabHome(copy).store().releases._database.transaction() as sql:
            sql.execute(f"DELETE FROM entries WHERE {change}")
        assert message in group.type("lab", "log", "--receipt", receipt, "--home", copy, succeeds=False)


def test_a_lab_audits_its_model_and_sends_nothing(consortium):
    home = LabHome(consortium.folder / "Oslo")
    log, splits = home.store().releases.verified(), home.store().patients.splits()
    assert "agree with the ledger" in consortium.do("Oslo", "lab audit", "--effort", "0.02")
    (results,) = [json.loads(file.read_text()) for file in home.folder.glob("results/*/audit.json")]
    by_patient = next(each for each in results["membership"] if each["unit"] == "patient")
    assert [by_patient["members"], by_patient["non_members"]] == [list(splits.values()).count(each) for each in (0, 2)]
    assert home.store().releases.verified() == log and home.store().patients.splits() == splits


def test_an_approval_fits_no_other_plan_and_ends_with_its_study(consortium):
    group = consortium
    assert "waiting for a person" in group.type(*run_words(group, "other", "patience=1"), succeeds=False)
    assert "lab approve" not in group.do("Oslo", "lab status")
    closed = json.loads((group.folder / "run/receipts.json").read_text())["study"]
    with channel_of(group) as (channel, _):
        again = Join(plan=Checkpoint(group.folder / "other").plan().model_copy(update={"study": closed}))
        assert [reply.reason for _, reply, _ in channel.exchange({"Oslo": pack(again)}, 30)] == ["this study is over"]
    for name in group.labs:
        group.edit_policy(name, "approval: true", "approval: false")


def test_disagreements_are_named_and_nothing_of_a_patient_gets_out(consortium, monkeypatch):
    group, received, honest = consortium, [], control.deserialize
    monkeypatch.setattr(
        control,
        "deserialize",
        lambda root, parts, limit: (received.extend(parts.values()), honest(root, parts, limit))[1],
    )
    data = [group.folder / f"{group.marker}-{number}" for number in range(3)]
    stray_class, broken = data[0] / group.marker, data[1] / f"sick/C77999_{group.marker}_cell_1.png"
    stray_class.mkdir()
    shutil.copy(next(data[2].rglob("*.png")), stray_class)
    broken.write_text(group.marker)
    group.edit_policy("Pune é", 'models: ["*"]', "models: [resnet*]")
    printed = group.type(*run_words(group, "refused"), succeeds=False)
    assert "Lima: its data needs mending" in printed and "Oslo: its data needs mending" in printed
    assert "Pune é: its policy does not accept the model test_resnet" in printed
    assert broken.name in (group.folder / "Oslo/errors.log").read_text()

    shutil.rmtree(stray_class)
    pixels = np.full((24, 24, 3), (201, 102, 153), dtype=np.uint8)
    Image.fromarray(pixels).save(broken)
    group.edit_policy("Pune é", "models: [resnet*]", 'models: ["*"]')
    printed += group.do(None, "resume", RUN=group.folder / "refused")
    stored = [content for folder in ("refused", "run", "hub") for content in files_in(group.folder / folder).values()]
    everything = b"".join([*received, *stored, (printed + group.log("hub") + group.log("study")).encode()])
    assert len(received) > 300
    for secret in (
        group.marker.encode(),
        group.marker.lower().encode(),
        b"C77999",
        b"UNINFECTED",
        b"Traceback",
        pixels[0].tobytes(),
    ):
        assert secret not in everything


def test_a_killed_lab_is_waited_for_and_a_killed_coordinator_resumes(consortium):
    group, run = consortium, consortium.folder / "killed"

    def rounds():
        return len(Checkpoint(run).state(0).history) if (run / "checkpoint").exists() else 0

    study = group.spawn(
        "study", run_words(group, "killed", "backbones=[test_resnet@4]", "train.rounds=7", "train.patience=null")
    )
    group.until(rounds)
    group.kill("Lima")
    group.start("Lima")
    group.until(lambda: "Lima takes part" in group.log("study"))
    assert "Lima is out: it is not connected" in group.log("study") and "Waiting, because" in group.log("study")
    group.until(lambda: rounds() >= 4)
    group.kill("hub")
    assert study.wait(60) == 1 and "fedsmear resume" in group.log("study")
    group.start("hub")
    group.until(lambda: group.connected() == set(group.labs))
    group.do(None, "resume", RUN=run)
    asked = [entry for entry in LabHome(group.folder / "Oslo").store().releases.verified() if entry["kind"] == "train"]
    assert sum(entry["study"] == asked[-1]["study"] for entry in asked) <= 7 + 2  # one repeat for each kill

    history = read_results(run)["training"]["test_resnet@4"]["history"]
    assert [entry["round"] for entry in history] == [*range(1, 8)]
    assert min(entry["validation_loss"] for entry in history) < history[0]["validation_loss"]


def test_a_bundle_is_evaluated_at_one_lab_or_trained_further(consortium):
    group, model = consortium, f"start_from={consortium.folder / 'run/model'}"
    log = LabHome(group.folder / "Oslo").store().releases
    before = len(log.verified())
    swaps = {"start_from=RUN/model": model, "out=CHECK": f"out={group.folder / 'check'}"}
    assert "Oslo: withheld" in group.do("hub", "coordinator run start_from", **swaps)
    since = log.verified()[before:]
    assert not any(entry["data"] for entry in since)
    assert "balanced accuracy" in (group.folder / "Oslo/results" / since[-1]["study"] / "report.html").read_text()

    home = ("--home", group.folder / "hub")
    group.type("coordinator", "run", model, "train.rounds=1", "train.lr=1e-9", f"out={group.folder / 'further'}", *home)
    assert weights_of(group.folder / "further") == pytest.approx(weights_of(group.folder / "run"), abs=1e-6)
    assert "started from an earlier model" in read_results(group.folder / "further")["privacy"]["statement"]


def test_xgboost_is_cross_validated_on_real_labs_and_its_bundle_evaluated(consortium):
    group, run = consortium, consortium.folder / "trees"
    heads = ("heads=[xgboost]", "heads.frozen=true", "heads.rounds=2", "heads.grid.xgboost=2")
    for name in group.labs:  # half of so small a lab is below the floor
        group.edit_policy(name, "min_images: 50\n  min_patients: 5", "min_images: 4\n  min_patients: 2")
    group.type(*run_words(group, "trees", "backbones=[test_resnet@4]", *heads, "folds=2"))
    folds = [read_results(run / f"fold-{number}") for number in (1, 2)]
    earlier = read_results(group.folder / "run")["census"]["overall"]
    untested = sum(sum(earlier[split]["images"].values()) for split in ("train", "validation"))
    assert 0.8 * untested < sum(fold["test"]["overall"]["images"] for fold in folds) < untested  # folds are blurred
    assert xgboost.Booster(model_file=run / "fold-1/model/test_resnet@4.xgboost.json").num_boosted_rounds() >= 1
    sent = [each for each in LabHome(group.folder / "Oslo").store().releases.verified() if each["kind"] == "histograms"]
    assert sent and all(each["masked"] for each in sent)

    again = (f"start_from={run / 'fold-1/model'}", "evaluate_only=true", f"out={group.folder / 'trees-again'}")
    group.type("coordinator", "run", *again, "--home", group.folder / "hub")
    assert np.array_equal(weights_of(group.folder / "trees-again"), weights_of(run / "fold-1"))


def test_a_private_study_cannot_reuse_unbounded_patients(consortium):
    printed = consortium.type(*run_words(consortium, "private", "privacy.epsilon=1"), succeeds=False)
    assert printed.count("only epsilon 0 and delta 0 left") >= 3


def test_a_detector_is_trained_on_real_labs_and_evaluated(consortium, fields):
    group, home = consortium, ("--home", consortium.folder / "hub")
    policies = {name: (group.folder / name / "policy.yaml").read_text() for name in group.labs}
    for number, name in enumerate(group.labs):
        own = shutil.copytree(fields, group.folder / f"fields-{number}")
        for file in list(own.glob("*/P*")):
            if int(file.name[1:].partition("_")[0]) % 3 != number:
                file.unlink()
        group.edit_policy(name, f"{group.marker}-{number}", own.name)
        group.edit_policy(name, '{"sick": "Parasitized"}', "null")
    words = [word for word in TINY_DETECTOR if not word.startswith(("labs=", "data."))]
    words += ["train.rounds=1", "train.min_steps=2", "classes=[Infected,red blood cell]"]
    group.type("coordinator", "run", *words, f"out={group.folder / 'boxes'}", *home)
    again = (f"start_from={group.folder / 'boxes/model'}", "evaluate_only=true", f"out={group.folder / 'boxes-again'}")
    group.type("coordinator", "run", *again, *home)
    first, second = (read_results(group.folder / run)["test"] for run in ("boxes", "boxes-again"))
    assert first["overall"]["models"]["fused"] == second["overall"]["models"]["fused"] and not any(
        first["labs"].values()
    )
    assert first["overall"]["models"]["fused"]["per_class"]["Infected"]["labelled"]
    study = json.loads((group.folder / "boxes/receipts.json").read_text())["study"]
    assert "test fields" in (group.folder / "Oslo/results" / study / "report.html").read_text()
    for name, text in policies.items():
        group.edit_policy(name, (group.folder / name / "policy.yaml").read_text(), text)


def test_a_withdrawn_patient_is_left_out_and_caches_are_purged(consortium):
    group = consortium
    assert "without DP" in group.do("Lima", "lab patient", ID="C770")
    assert "no patient C7" in group.type("lab", "withdraw", "C7", "--home", group.folder / "Lima", succeeds=False)
    group.do("Lima", "lab withdraw", ID="c770")
    group.type(*run_words(group, "fewer", "train.rounds=1", "backbones=[test_resnet@2]"))
    study = json.loads((group.folder / "fewer/receipts.json").read_text())["study"]
    used = LabHome(group.folder / "Lima").store().ledger.patients_of(study)
    assert len(used) == 9 and "c770" not in used
    group.do("Lima", "lab purge")
    assert not list((group.folder / "Lima/cache").glob("*"))
    assert [(group.folder / name).stat().st_mode & 0o777 for name in ("hub", "Lima", "Lima/keys.json")] == [
        0o700,
        0o700,
        0o600,
    ]


def test_shipped_code_other_versions_and_huge_messages_are_refused(consortium, tmp_path):
    group, planted = consortium, tmp_path / "ran"
    code = f"open({str(planted)!r}, 'w')"
    plan = open_study(
        fedsmear.settings(*TINY).study(), StudySpec(group.labs, ("Parasitized", "Uninfected"), 0, {}, True)
    ).plan
    backbone = plan.backbones[0]
    from_a_path = backbone.model_copy(
        update={"architecture": backbone.architecture.model_copy(update={"backbone": f"local-dir:{tmp_path}"})}
    )
    group.edit_policy("Lima", "max_message_mb: 2000", "max_message_mb: 1")
    with channel_of(group) as (channel, grid):

        def reason(content):
            ((_, reply, arrays),) = channel.exchange({"Lima": content}, 30)
            assert reply.outcome != "done" and not arrays
            return reply.reason

        shipped = Packet(json.dumps({"step": "ask", "_target_": "builtins.exec", "source": code}), {})
        assert "not a request" in reason(shipped)
        assert "not a request" in reason(pack(Join(plan=plan.model_copy(update={"backbones": (from_a_path,)}))))
        app = RecordDict(
            {"arrays": to_records(shipped)["arrays"], "fab": ConfigRecord({"client_app.py": code.encode()})}
        )
        (reply,) = grid.send_and_receive([Message(app, grid.nodes["Lima"], "train")], timeout=30)
        assert "not a request" in reply.content["letter"]["json"]
        assert "not the coordinator's version" in reason(pack(Join(plan=plan, version="0.0.1")))
        assert "larger than the limit of 1 MB" in reason(pack(Close(study=plan.study), {"big": np.ones(10**6)}))
    assert not planted.exists()


def test_the_port_offers_nothing_but_messages_for_enrolled_labs(consortium):
    group, home = consortium, LabHome(consortium.folder / "Oslo")
    routes = {path for path in create_app().openapi()["paths"] if "{" not in path} | {"/docs"}
    assert {"/v1/fleet/register-node", "/v1/fleet/get-fab", "/v1/fleet/get-run"} < routes and any(
        "control" in path for path in routes
    )
    key = home.keys().node
    signed = datetime.now(UTC).isoformat()
    as_a_lab = {
        auth.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(home.card().node_key.encode()).decode(),
        auth.TIMESTAMP_HEADER: signed,
        auth.FLEET_HTTP_SIGNATURE_HEADER: b64encode(
            node_auth_http_interceptor.sign_message(key, signed.encode())
        ).decode(),
    }
    trust = ssl.create_default_context(cadata=home.federation().authority)
    with httpx.Client(base_url=f"https://{group.address}", verify=trust, trust_env=False) as client:
        assert {client.post(path, headers=as_a_lab).status_code for path in routes - auth.CALLS} == {404}
        assert {client.post(path).status_code for path in auth.CALLS} == {403}
        assert client.post("/v1/fleet/push-object", headers=as_a_lab, content=bytes(7 * 2**20)).status_code == 413
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{group.address}/v1/fleet/pull-messages", trust_env=False)


def test_strangers_wrong_authorities_wrong_clocks_and_impostors_are_refused(consortium, monkeypatch):
    group = consortium
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    fingerprint = group.make_lab("Kumasi", group.folder / f"{group.marker}-0")
    federation, key = LabHome(group.folder / "Oslo").federation(), LabHome(group.folder / "Kumasi").keys().node

    def trouble(federation=federation):
        try:
            with SuperNode(federation, key):
                return None
        except LinkError as error:
            return explain(error)

    assert "never added" in trouble()
    card = group.folder / "Kumasi/card.json"
    assert "fingerprints differ" in group.type(
        "coordinator", "add-lab", card, "--fingerprint", "0" * 40, "--home", group.folder / "hub", succeeds=False
    )
    group.add("Kumasi", fingerprint)
    group.until(lambda: trouble() is None)
    other = certificates.public_part(certificates.new_authority())
    assert "not from the authority" in trouble(federation.model_copy(update={"authority": other}))

    with monkeypatch.context() as patch:
        patch.setattr(node_auth_http_interceptor, "now", lambda: datetime.now(UTC) + timedelta(seconds=60))
        patch.setattr(time, "time", lambda real=time.time: real() + 60)
        assert re.search(r"clock is 6\d s ahead", trouble())
    assert re.search(r"Kumasi: not connected, its clock is \d+ s ahead", group.do("hub", "coordinator status"))

    with channel_of(group) as (_, grid), SuperNode(federation, key) as node:
        instruction = Message(to_records(pack(Close(study="0" * 16))), grid.nodes["Oslo"], "query")
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            node._send(instruction)
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            node._send(Message(RecordDict(), reply_to=instruction))


def test_renewing_revoking_and_stopping(consortium):
    group = consortium
    host, port = group.address.split(":")
    served = ssl.get_server_certificate((host, int(port)))
    group.do("hub", "coordinator renew")
    group.until(lambda: ssl.get_server_certificate((host, int(port))) != served)

    group.do("hub", "coordinator revoke")
    group.until(lambda: "has been revoked" in group.do("Oslo", "lab status"))
    assert "no lab Oslo" in group.type(*run_words(group, "never", "labs=[Oslo,Lima]"), succeeds=False)
    fingerprint = re.search(r"fingerprint: (\S+)", group.do("Oslo", "lab renew"))[1]
    group.join("Oslo", group.add("Oslo", fingerprint))
    group.until(lambda: "Oslo" in group.connected())

    for name in group.labs:
        group.do(name, "lab stop")
    group.do("hub", "coordinator stop")
    assert [group.processes[name].wait(30) for name in ("hub", *group.labs)] == [0] * 4
    assert group.used == group.documented
