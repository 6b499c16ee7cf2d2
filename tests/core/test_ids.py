import json
import random

import pytest
from smg_grpc_proto import sglang_scheduler_pb2

from smg._core import TokenIds


@pytest.mark.parametrize("bits", [1, 7, 8, 14, 15, 21, 22, 28, 29, 31])
def test_ids_are_written_as_protobuf_and_json_write_them(bits):
    rng = random.Random(bits)
    ids = [0, 2**bits - 1, *(rng.getrandbits(rng.randint(1, bits)) for _ in range(500)), 2**bits - 1]
    request = sglang_scheduler_pb2.GenerateRequest(tokenized={"input_ids": ids})
    path = tuple(message.ListFields()[0][0].number for message in (request, request.tokenized))
    assert TokenIds(ids).to_protobuf(path) == request.SerializeToString()
    assert json.loads(TokenIds(ids).to_json()) == ids


@pytest.mark.parametrize("bad", [-1, 2**31, 2**64, 1.5, "7"])
def test_what_is_not_a_token_id_is_refused(bad):
    with pytest.raises(ValueError, match="is not a token id"):
        TokenIds([1, bad])
