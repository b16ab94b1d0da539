"""The real hub client, against a small hub of our own on the loopback address."""

import base64
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers as hf

import hydratune
from helpers import DEMO, run, settings
from hydratune.commands.fetch import fetch

TOKEN, COMMIT = "hf_madeUpForThisTest", "1" * 40
MIRROR_TIMEOUT = 1_500_000_000  # as mirrors of the hub advise, and longer than a selector can wait
CARD = {
    "configs": [{"config_name": "topics", "data_files": [{"split": s, "path": f"{s}.csv"} for s in ("train", "test")]}]
}
DATA_FILES = {
    "README.md": f"---\n{json.dumps(CARD)}\n---\n".encode(),
    **{name: (DEMO / name).read_bytes() for name in ("train.csv", "test.csv")},
}


class Hub(BaseHTTPRequestHandler):
    def reply(self, body, code=200):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        headers = {"Content-Length": len(content), "ETag": f'"{len(content):040}"', "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if code == 404 else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        path, _, _ = self.path.partition("?")
        self.server.paths.append(path)
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in DATA_FILES.items()
        ]
        if path.startswith("/api/models/"):
            self.reply({"id": "me/tuned", "private": self.server.private})
        elif path.endswith(f"/tree/{COMMIT}"):
            self.reply(listing)
        elif path.startswith("/api/datasets/me/demo") and "/tree/" not in path:
            self.reply({"id": "me/demo", "sha": COMMIT, "siblings": [{"rfilename": name} for name in DATA_FILES]})
        elif path.startswith("/datasets/me/demo/resolve/") and path.rpartition("/")[2] in DATA_FILES:
            self.reply(DATA_FILES[path.rpartition("/")[2]])
        else:
            self.reply({"error": "not found"}, 404)

    do_HEAD = do_GET

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        url = f"http://127.0.0.1:{server.server_port}/me/tuned"
        if "/paths-info/" in self.path:
            names = [name for name in DATA_FILES if name.encode() in body]
            self.reply([{"type": "file", "path": name, "size": len(DATA_FILES[name]), "oid": COMMIT} for name in names])
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            if server.private is None:
                server.private = asked.get("private") or asked.get("visibility") == "private"
            self.reply({"url": url})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.reply(
                {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            server.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
            self.reply({"commitUrl": f"{url}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply({})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.commits, server.paths = None, [], []
        server.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ETAG_TIMEOUT": str(MIRROR_TIMEOUT),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def push(models, tmp_path, env, *overrides):
    arguments = settings(models("bert"), "trainer.epochs=2", "hub.repo=me/tuned", f"hydra.run.dir={tmp_path / 'run'}")
    done = run("train", *arguments, *overrides, env=env)
    assert json.loads((tmp_path / "run/result.json").read_text())["status"] == "completed"
    return done


def test_pushes_are_private_and_hold_the_model_and_nothing_else(models, tmp_path, hub):
    done = push(models, tmp_path, hub.env, "hub.every_save=true", "model.lora.rank=2")
    assert hub.private is True and len(hub.commits) == 2
    card = hub.commits[-1].pop("README.md").decode()
    assert hub.commits[-1] == {path.name: path.read_bytes() for path in (tmp_path / "run/model").iterdir()}
    assert "| test | accuracy |" in card
    uploaded = card.encode() + b"".join(hub.commits[-1].values())
    assert str(tmp_path.parent).encode() not in uploaded and str(DEMO).encode() not in uploaded
    written = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert TOKEN.encode() not in written + uploaded + (done.stdout + done.stderr).encode()
    for name, content in hub.commits[0].items():
        (tmp_path / name).write_bytes(content)
    assert hf.AutoModelForSequenceClassification.from_pretrained(tmp_path).config.num_labels == 4


@pytest.mark.parametrize(("token", "reason"), [("hf_wrong", "401"), (TOKEN, "hub.private=false")])
def test_a_refused_push_or_a_public_repository_harms_nothing(models, tmp_path, hub, token, reason):
    hub.private = token != TOKEN
    assert reason in push(models, tmp_path, hub.env | {"HF_TOKEN": token}).stderr
    assert not hub.commits
    run("train", f"resume={tmp_path / 'run'}", "hub.private=false", env=hub.env, cwd=tmp_path)
    assert len(hub.commits) == 1


def test_a_data_set_from_the_hub_then_from_its_cache_then_out_of_reach(models, hub):
    arguments = settings(
        models("bert"), "data=imdb", "data.path=me/demo", "data.name=topics", f"data.revision={COMMIT}"
    )
    online = run("inspect_data", *arguments, env=hub.env).stdout
    assert "rows read 240 held out 60" in " ".join(online.split())
    assert f"/api/datasets/me/demo/revision/{COMMIT}" in hub.paths
    hub.shutdown()
    hub.server_close()
    assert run("inspect_data", *arguments, env=hub.env).stdout == online
    message = run("train", "data=imdb", f"hydra.run.dir={hub.env['HF_HOME']}/run", env=hub.env, succeeds=False).stderr
    assert "hub could not be reached" in message and "data.path" in message


def test_a_stream_from_the_hub(models, tmp_path, hub):
    data = [
        "data=qa",
        "data.path=me/demo",
        "data.name=topics",
        "data.prompt=text",
        "data.answer=label",
        "data.streaming=true",
    ]
    run(
        "train",
        *settings(models("gpt2"), *data),
        "trainer.max_steps=20",
        f"hydra.run.dir={tmp_path / 'run'}",
        env=hub.env,
    )
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["steps"], result["data"]["rows_read"], result["test"]["examples"]) == (20, 240, 60)


def test_a_repository_without_a_model_is_named_as_the_cause(tmp_path, hub):
    message = run("train", "model.name=me/adapter", env=hub.env, cwd=tmp_path, succeeds=False).stderr
    assert "model.name=me/adapter has no config.json" in message


def test_a_model_that_has_left_the_cache_is_downloaded_again(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    config = hydratune.compose("model=tiny", "trainer=smoke", "data.limit=8")
    fetch(config)
    [weights] = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    weights.resolve().unlink()
    assert hydratune.train(config, tmp_path / "run")["status"] == "completed"
