"""The RPCs that need no worker."""

from typing import Any

import msgspec

from smg.api.grpc.call import Call
from smg.api.options import token_ids
from smg.engines.base import EngineInfo, Feature
from smg.errors import GatewayError, Kind, invalid
from smg.fleet.fleet import Fleet
from smg.fleet.model import Model
from smg.pipeline.prompts import check_vocabulary
from smg.protos import runtime


async def tokenize(call: Call, message: Any) -> Any:
    fleet = call.pipeline.fleet
    model = fleet.catalog.find(call.model)
    ids = await model.codec.encode(
        message.text, message.add_special_tokens or not message.HasField("add_special_tokens")
    )
    context = fleet.context_of(model)
    return runtime.TokenizeResponse(tokens=ids.tolist(), count=len(ids), max_model_len=context, input_text=message.text)


async def detokenize(call: Call, message: Any) -> Any:
    model, ids = call.pipeline.fleet.catalog.find(call.model), token_ids("tokens", message.tokens)
    check_vocabulary(model, "tokens", [ids.largest() or 0])
    return runtime.DetokenizeResponse(text=model.codec.tokenizer.decode(ids, True))


async def health_check(call: Call, _: Any) -> Any:
    return runtime.HealthCheckResponse(healthy=call.pipeline.is_ready)


async def get_model_info(call: Call, _: Any) -> Any:
    fleet = call.pipeline.fleet
    model = fleet.catalog.find(call.model)
    if (info := _described(fleet, model)) is None:
        raise GatewayError(Kind.UNAVAILABLE, f"No worker is available for {model.name}.", code="no_workers")
    facts = {
        "model_path": info.model_path,
        "served_model_name": model.name,
        "tokenizer_path": info.tokenizer_path,
        "is_generation": fleet.offers(model, Feature.GENERATION),
        "model_type": model.codec.files.config.get("model_type"),
        "architectures": model.codec.files.config.get("architectures"),
    }
    return runtime.GetModelInfoResponse(model_path=info.model_path, json_info=msgspec.json.encode(facts).decode())


async def list_models(call: Call, _: Any) -> Any:
    fleet = call.pipeline.fleet
    models = fleet.catalog.models.values()
    return runtime.ListModelsResponse(
        models=[{"id": model.name, "root": model.name, "max_model_len": fleet.context_of(model)} for model in models]
    )


async def abort(call: Call, message: Any) -> Any:
    if not (message.rid or message.abort_all):
        raise invalid("rid", "or `abort_all` is required.")
    rid = None if message.abort_all else message.rid
    found = call.abortable.abort(call.caller, rid) | await call.pipeline.siblings.abort(call.caller, rid)
    return runtime.AbortResponse(success=found or message.abort_all)


def _described(fleet: Fleet, model: Model) -> EngineInfo | None:
    return next((worker.info for worker in fleet.workers.values() if worker.model is model), None)
