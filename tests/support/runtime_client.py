"""A client of `sglang.runtime.v1`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import pytest

from smg import protos
from tests.support.gateway import Gateway, free_port, gateway

SERVICE = "sglang.runtime.v1.SglangService"


class Client:
    """`client.Embed(input_ids=[1])` gives the response, or the call of a streaming RPC."""

    def __init__(self, channel: grpc.Channel, headers=(), target=""):
        self.channel, self.headers, self.target = channel, dict(headers), target

    def sending(self, headers: dict) -> "Client":
        return Client(self.channel, self.headers | headers, self.target)

    def __getattr__(self, name):
        if (method := protos.service(SERVICE).methods_by_name.get(name)) is None:
            raise AttributeError(name)
        stub = (self.channel.unary_stream if method.server_streaming else self.channel.unary_unary)(
            f"/{SERVICE}/{name}", response_deserializer=protos.response_type(SERVICE, name).FromString
        )

        def call(body=None, **fields):
            fields |= {} if body is None else {"json_body": json.dumps(body).encode()}
            request = getattr(protos.runtime, method.input_type.name)(**fields)
            return stub(request.SerializeToString(), metadata=list(self.headers.items()), timeout=120)

        return call


def meta_info(response) -> dict:
    return {name: json.loads(value) for name, value in response.meta_info.items()}


def refusal(call) -> grpc.RpcError:
    with pytest.raises(grpc.RpcError) as raised:
        list(result) if isinstance(result := call(), Iterator) else None
    return raised.value


@contextmanager
def grpc_gateway(engines, *flags, channel_options=(), **options) -> Iterator[tuple[Gateway, Client]]:
    port = free_port()
    with (
        gateway(engines, "--grpc-port", str(port), *flags, **options) as started,
        grpc.insecure_channel(f"127.0.0.1:{port}", channel_options) as channel,
    ):
        yield started, Client(channel, target=f"127.0.0.1:{port}")
