"""A stand-in for the W&B service, on loopback. It keeps what the real SDK sends it."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.views, self.files, self.unknown = {}, [], {}, set()
        self.streams = defaultdict(dict)
        # A pattern of the requests that get a 503.
        self.down_for = None
        # The ids of deleted runs, and the status with which the service refuses them.
        self.deleted, self.refusal = set(), 409
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # The SDK hangs up on idle connections.

    def delete(self, run):
        self.deleted.add(run)
        del self.runs[run]

    def history(self, run):
        return [json.loads(line) for _, line in sorted(self.streams[run, "wandb-history.jsonl"].items())]

    def summary(self, run):
        return json.loads(self.streams[run, "wandb-summary.json"].get(0, "{}"))

    def answer(self, operation, given):
        if respond := getattr(self, operation, None):
            return respond(given)
        self.unknown.add(operation)
        return {}

    def Viewer(self, given):
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}

    GetViewer = GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self, given):
        return {"serverInfo": {"features": []}}

    ServerFeatures = ServerFeaturesQuery

    def RunStoppedStatus(self, given):
        return {"project": {"run": {"stopped": False}}}

    def RunResumeStatus(self, given):
        if (run := given["name"]) not in self.runs:
            return {"model": None}
        lines = [json.dumps(row) for row in self.history(run)]
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "tags": [], "wandbConfig": '{"t": 1}'}
        state = {"id": run, "name": run, "summaryMetrics": json.dumps(self.summary(run))}
        return {"model": {"bucket": state | counts | tails | {"config": self.runs[run]["config"]}}}

    def UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs.setdefault(name, {})
        run |= {key: value for key, value in given.items() if value is not None}
        project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": "team"}}
        bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
        return {"upsertBucket": {"bucket": bucket}}

    def CreateRunFiles(self, given):
        files = [{"name": name, "uploadUrl": self._upload(given["run"], name)} for name in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def InputFields(self, given):
        return {"TypeInfo": {"inputFields": []}}

    def ArtifactType(self, given):
        return {"project": None}

    def CreateArtifact(self, given):
        # As for content that the service has already, which needs no upload.
        artifact = {"id": "1", "digest": given["input"]["digest"], "state": "COMMITTED", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def View(self, given):
        if not any(run["project"] == given["name"] for run in self.runs.values()):
            return {"project": None}
        edges = [{"node": view} for view in self.views if view["name"] == given["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    def UpsertView2(self, given):
        """Without an id it makes a new view, whatever the name."""
        if "id" not in given:
            self.views.append({"id": str(len(self.views)), "saves": 0})
        view = self.views[int(given.get("id", -1))]
        view |= given | {"saves": view["saves"] + 1, "updatedAt": "2027-01-01T00:00:00"}
        return {"upsertView": {"view": view, "inserted": "id" not in given}}

    def _upload(self, run, name):
        return f"{self.url}/upload/{run}/{quote(name)}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if server.down_for and re.search(server.down_for, self.path):
            return self._send(503, {})
        if self.command == "PUT":
            server.files[unquote(self.path).removeprefix("/upload/")] = body
            return self._send(200, {})
        given = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            for name, chunk in given.get("files", {}).items():
                server.streams[self.path.split("/")[-2], name] |= dict(enumerate(chunk["content"], chunk["offset"]))
            return self._send(200, {})
        operation = re.search(r"(?:query|mutation)\s+(\w+)", given["query"])[1]
        if operation == "UpsertBucket" and (name := given["variables"].get("name")) in server.deleted:
            message = f"run {name} was previously created and deleted; try a new run id"
            return self._send(server.refusal, {"errors": [{"message": message, "path": ["upsertBucket"]}]})
        return self._send(200, {"data": server.answer(operation, given.get("variables"))})

    do_PUT = do_POST

    def _send(self, code, content):
        body = json.dumps(content).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
