"""A mock of vLLM handing out hidden states, on loopback. transformers' own forward pass runs."""

import base64
import contextlib
import fcntl
import http.server
import io
import json
import threading
import time
import uuid

import PIL.Image
import safetensors.torch
import torch
import transformers


class Server(http.server.ThreadingHTTPServer):
    """`before(body)` may wait, or give a status. `tamper(tensors)` changes what is written."""

    request_queue_size = 256

    def __init__(self, model, layers, folder, says=None, positions=512, processor=None):
        super().__init__(("127.0.0.1", 0), Handler)
        loader = "AutoModelForImageTextToText" if processor else "AutoModelForCausalLM"
        self.model, self.processor = getattr(transformers, loader).from_pretrained(model), processor
        self.layers, self.folder, self.positions = layers, folder, positions
        says = layers if says is None else says
        self.names = [str(model)] + [f"{model}@layers-{'-'.join(map(str, says))}"] * bool(says)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.before, self.tamper = lambda body: None, lambda tensors: tensors
        self.tokenizer, self.babbles = transformers.AutoTokenizer.from_pretrained(model), False
        self.prompts, self.busy = [], threading.Lock()
        decoder = self.model.model.language_model if processor else self.model
        [stack] = [m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList)]
        stack[-1].register_forward_hook(lambda *seen: setattr(self, "unnormed", seen[2]))
        self.entering = {}  # each layer's input, which has DeepStack's addition
        for number, layer in enumerate(stack):
            layer.register_forward_pre_hook(lambda _, x, n=number: self.entering.update({n: x[0]}))

    @torch.no_grad()
    def complete(self, body):
        prompt = body.get("prompt") or self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_dict=False
        )
        inputs = {"input_ids": torch.tensor([prompt])}
        if parts := body.get("content_parts"):
            files = [io.BytesIO(base64.b64decode(part["url"].partition(",")[2])) for part in parts]
            pictures, place = list(map(PIL.Image.open, files)), self.processor.image_token
            inputs = self.processor(
                text=[place * len(files)], images=[pictures], return_tensors="pt"
            )
            token, grids = (
                self.processor.image_token_id,
                iter(inputs["image_grid_thw"].prod(1) // 4),
            )
            counts = torch.tensor([next(grids, 1) if x == token else 1 for x in prompt])
            ids = torch.tensor([prompt]).repeat_interleave(counts, 1)
            inputs = inputs | {"input_ids": ids, "mm_token_type_ids": (ids == token).long()}
            del inputs["attention_mask"]
        ids = inputs["input_ids"]
        with self.busy:
            out = self.model(**inputs)
            last = self.unnormed[0] if isinstance(self.unnormed, tuple) else self.unnormed
            states = [*self.entering.values(), last]
            choice = {"finish_reason": "length", "message": {"content": str(body.get("seed"))}}
            if body.get("return_token_ids") and not (self.babbles and "messages" in body):
                stops, most = body.get("stop_token_ids", [0]), body["max_tokens"]
                choice["prompt_token_ids"] = prompt
                whole = self.model.generate(**inputs, max_new_tokens=most, eos_token_id=stops)
                choice["token_ids"] = whole[0, ids.shape[1] :].tolist()
        if count := body.get("logprobs"):
            values, at = (x.tolist() for x in out.logits[0, -1].log_softmax(-1).topk(count))
            top = {f"token_id:{n}": value for n, value in zip(at, values, strict=True)}
            choice["logprobs"] = {"top_logprobs": [top]}
        taken = torch.stack([states[layer][0] for layer in self.layers], 1)
        return choice, {"hidden_states": taken, "token_ids": ids[0]}

    def handle_error(self, *_):
        pass  # a client that has gone


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        models = [{"id": n, "max_model_len": self.server.positions} for n in self.server.names]
        self.reply(self.server.before({}) or 200, {"data": models})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if status := server.before(body) or 404 * (body["model"] not in server.names):
            return self.reply(status, {})
        if self.path == "/inference/v1/generate":
            body |= body["sampling_params"] | {
                "prompt": body["token_ids"],
                "return_token_ids": True,
            }
        server.prompts.append(body.get("prompt"))
        choice, tensors = server.complete(body)
        if not server.folder:
            return self.reply(200, {"choices": [choice], "kv_transfer_params": None})
        path = server.folder / f"cmpl-{body.get('request_id', uuid.uuid4().hex)}-0.safetensors"
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            where = {"hidden_states_path": str(path)}
            self.reply(200, {"choices": [choice], "kv_transfer_params": where})
            time.sleep(0.01)  # the reply precedes the write
            if tensors := server.tamper(tensors):
                safetensors.torch.save_file(tensors, path)

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", len(text := json.dumps(content).encode()))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(*arguments, **options):
    with Server(*arguments, **options) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        try:
            yield running
        finally:
            running.shutdown()
