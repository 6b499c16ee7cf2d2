"""SGLang 1.0's real Rust server, in front of a scheduler that counts on from the prompt's last id.

It ends a reply with EOS in place of a multiple of 1000, and finds its queue full for a prompt that ends in 0.
"""

import argparse
import json
import re
import sys
import sysconfig
import time
from importlib import import_module

import msgspec
import numpy as np

sys.path.append(sysconfig.get_path("purelib") + "/sglang/srt/rust_extensions")  # `sglang` itself needs torch
rust = import_module("_server")
EOS, CONTEXT = 2, 512


def server_arguments(flags):
    model = {"context_len": CONTEXT, "vocab_size": 49152, "is_multimodal": False, "model_type": "llama"}
    limits = {"max_req_len": CONTEXT, "max_req_input_len": CONTEXT - 6}
    known = limits | {
        "model_path": flags.model,
        "served_model_name": "model",
        "tokenizer_path": flags.model,
        "public_tokenizer_path": flags.model,
        "host": flags.host,
        "port": flags.port,
        "api_key": flags.api_key,
        "incremental_streaming_output": flags.incremental,
        "disaggregation_mode": rust.DisaggregationMode.Null,
        "model_config": rust.ModelConfig(
            **model, architectures=[], default_sampling_params=rust.DefaultSamplingParams()
        ),
        "default_max_new_tokens": 128,
        "max_total_num_tokens": 8192,
        "grpc_response_timeout_secs": 300,
        "tokenizer_worker_num": 1,
        "detokenizer_worker_num": 1,
        "log_level": "warning",
        "skip_server_warmup": True,
        "version": "1.0.1",
    }
    known |= dict.fromkeys(["default_chat_template_kwargs", "deployment_info"], "{}")
    known["launch_server_info"] = json.dumps(limits)
    known["launch_model_info"] = json.dumps({"is_generation": True})
    # Every keyword is required. The others get the first blank of a type that they take.
    names = re.findall(r"\w+", rust.ServerArgs.__text_signature__)
    blanks = {name: [None, False, 0, "", [], {}] for name in names if name not in known}
    while True:
        try:
            return rust.ServerArgs(**known, **{name: values[0] for name, values in blanks.items()})
        except TypeError as error:
            refused = re.search(r"(?:argument|processing) '(\w+)'", f"{error} {getattr(error, '__notes__', '')}")
            blanks[refused[1]].pop(0)


def push(server, rid, prompt_tokens, ids, finish):
    header = msgspec.msgpack.encode([[rid], [finish], [prompt_tokens], [len(ids)], [0], [0]])
    server.push_decode_result_batch(header, [np.array(ids, np.int64).tobytes()])


def admit(server, request, running):
    kind, rid, *fields = msgspec.msgpack.decode(request.header)
    print(kind, fields, flush=True)
    if kind == "AbortReq":
        running.pop(rid, None)
    elif kind == "GetInternalStateReq":
        server.push_control_result(rid, msgspec.msgpack.encode({"internal_state": {}}))
    elif kind == "FreezeGCReq":
        pass
    elif (prompt := np.frombuffer(dict(request.buffers)["input_ids"], np.int64))[-1] == 0:
        push(
            server, rid, len(prompt), [], {"type": "abort", "message": "The request queue is full.", "status_code": 503}
        )
    else:
        running[rid] = len(prompt), int(prompt[-1])


def step(server, running):
    for rid, (prompt_tokens, last) in list(running.items()):
        print("Decode batch", flush=True)
        running[rid] = prompt_tokens, last + 1
        if (last + 1) % 1000:
            push(server, rid, prompt_tokens, [last + 1], None)
        else:
            push(server, rid, prompt_tokens, [EOS], {"type": "stop", "matched": EOS})
            del running[rid]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--api-key")
    parser.add_argument("--incremental", action="store_true")
    server, running = rust.Server(server_arguments(parser.parse_args())), {}
    while True:
        for request in server.recv_requests(64):
            admit(server, request, running)
        step(server, running)
        time.sleep(0.05)


main()
