"""A loopback server that answers as `vllm serve` does, and can be given its faults."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM

import tiny


class Loopback:
    """Serves `self.answer(method, path, body)`, which returns a status and a value."""

    def __enter__(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
                outer.authorization = self.headers.get("Authorization")
                status, value = outer.answer(self.command, self.path, body)
                data = value if isinstance(value, bytes) else json.dumps(value).encode()
                self.send_response(status)
                if 300 <= status < 400:
                    self.send_header("Location", value)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PUT = handle_any

            def log_message(self, *message):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *request: None  # a client that gave up has closed its end
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


class FakeHub(Loopback):
    """Takes every file as a small one, and keeps what was committed."""

    def __init__(self):
        self.files, self.created = {}, []

    def answer(self, method, path, body):
        if path.endswith("/repos/create"):
            self.created.append(json.loads(body))
            return 200, {"url": f"{self.url}/someone/{self.created[-1]['name']}"}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "1"} for name in self.files]
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            return 200, {"commitUrl": f"{self.url}/someone/model/commit/1", "commitOid": "1"}
        return 200, {}


class FaultyVLLM(Loopback):
    def __init__(self, fault=None):
        self.fault, self.asked, self._model, self._lock = fault, [], tiny.model(), threading.Lock()

    def answer(self, method, path, body):
        self.asked.append(path)
        body, fault = json.loads(body or "{}"), self.fault
        if path == "/health" and fault == "hung" and "/v1/completions" in self.asked:
            return 503, "the engine is dead"
        if path == "/v1/load_lora_adapter" and fault == "low rank":
            return 500, {"error": {"message": "LoRA rank 32 is greater than max_lora_rank 16."}}
        if path == "/v1/models":
            return 200, "hello" if fault == "not vllm" else {"data": [{"id": "tiny"}]}
        if path == "/tokenize":
            return 200, {"tokens": [1, 2] if fault == "another tokenizer" else tiny.tokenizer().encode(body["prompt"])}
        if path == "/collective_rpc":
            return (404, "Not Found") if fault == "no dev mode" else (200, self._reload(body["kwargs"]["weights_path"]))
        if path == "/v1/chat/completions":
            return 200, self.chat(body)
        if path != "/v1/completions":
            return 200, None
        if fault in ("slow", "hung") and self.asked.count(path) == 1:
            time.sleep(1)
        if fault == "failing" or (fault == "flaky" and self.asked.count(path) % 2):
            return 500, "out of order"
        with self._lock:
            return 200, {"choices": [self._choice(body, index) for index in range(body["n"])]}

    def _reload(self, folder):
        if self.fault == "stale" and self.asked.count("/collective_rpc") > 2:
            return
        head, self._model = self._model.lm_head, AutoModelForCausalLM.from_pretrained(folder)
        if self.fault == "tied":
            self._model.lm_head = head

    @torch.no_grad()
    def _choice(self, body, index):
        ids, logprobs, tops, random = [], [], [], torch.Generator().manual_seed(body["seed"] + index)
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            logits = self._model(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            for token, bias in body["logit_bias"].items():
                logits[int(token)] += bias
            scores = (logits / body["temperature"]).log_softmax(0)
            ids.append(scores.exp().multinomial(1, generator=random).item())
            logprobs.append((logits.log_softmax(0) if self.fault == "raw log-probs" else scores)[ids[-1]].item())
            likeliest = [*scores.topk(body["logprobs"]).indices.tolist(), ids[-1]]
            tops.append({f"token_id:{token}": scores[token].item() for token in likeliest})
            if any(stop in tiny.tokenizer().decode(ids) for stop in body.get("stop", ())):
                break
        return {"index": index, "token_ids": ids, "logprobs": {"token_logprobs": logprobs, "top_logprobs": tops}}
