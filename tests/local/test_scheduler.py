import grpc
import pytest
import torch

from tests.local.clients import eventually, generated, refused, served, streamed_ids

ENDLESS = {"max_tokens": 29000, "ignore_eos": True}
PROMPT = [5, 6, 7]


def idle(client):
    return (client.engine.load.running, client.engine.load.waiting) == (0, 0)


def test_rows_of_many_lengths_join_and_leave(tiny, client):
    random = torch.Generator().manual_seed(1)
    lengths = [(3, 90), (600, 5), (1, 30), (40, 1), (256, 12), (257, 70), *[(9, 9)] * 6]
    asks = [(torch.randint(20, 40000, [length], generator=random).tolist(), count) for length, count in lengths]
    calls = [client.start(*ask) for ask in asks]
    assert [streamed_ids(call) for call in calls] == [generated(tiny.network, *ask) for ask in asks]


def test_prompt_logprobs_span_the_pieces_of_a_long_prompt(tiny, clients):
    prompt = list(range(100, 400))
    scored = clients["vllm"].whole(prompt, 1, prompt_logprobs=0).input_logprobs
    with torch.inference_mode():
        expected = tiny.network(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(299), prompt[1:]]
    assert list(scored.token_ids) == prompt
    assert [entry.value for entry in scored.token_logprobs[1:]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_seed_gives_the_same_choices_alone_and_in_a_batch(clients):
    def choices(seed):
        _, completes = clients["vllm"].run(PROMPT, 5, stream=False, temperature=1, n=10, seed=seed)
        return [tuple(complete.output_ids) for complete in completes]

    alone = choices(7)
    other = clients["vllm"].start(list(range(50, 90)), temperature=1, **ENDLESS)
    next(other)
    assert choices(7) == alone != choices(8)
    other.cancel()
    assert len(set(alone)) == 10  # more choices than the batch has rows


def test_cancelling_stops_the_work(client):
    call = client.start(PROMPT, **ENDLESS)
    next(call)
    assert not idle(client)
    call.cancel()
    eventually(lambda: idle(client))


def test_abort_ends_that_stream_alone(client):
    target, other = (client.start(PROMPT, request_id=name, **ENDLESS) for name in ("target", "other"))
    next(target), next(other)
    client.abort("target")
    assert list(target)[-1].complete.finish_reason in ("abort", "cancelled")
    eventually(lambda: client.engine.load.running == 1)
    assert other.cancel()


def test_a_full_queue_refuses_and_then_recovers(tiny):
    with served(tiny, max_batch_size=1, max_queued=1) as clients:
        client = clients["sglang"]
        running = client.start(PROMPT, **ENDLESS)
        next(running)
        waiting = client.start(PROMPT, request_id="waiting")
        eventually(lambda: client.engine.load.waiting == 1)
        [load] = client.stub.GetLoads(client.pb.GetLoadsRequest()).loads
        assert (load.num_running_reqs, load.num_waiting_reqs) == (1, 1) and 0 < load.token_usage < 1
        with refused("queue is full", grpc.StatusCode.RESOURCE_EXHAUSTED):
            client.ids(PROMPT)
        client.abort("waiting")
        assert [response.complete.finish_reason for response in waiting] == ["abort"]
        last = client.start(PROMPT)
        running.cancel()
        assert streamed_ids(last) == generated(tiny.network, PROMPT, 4)


@pytest.mark.parametrize("fault", ["raises", "nan"])
@pytest.mark.parametrize("phase", ["prompt", "decode"])
def test_one_requests_failure_spares_the_others(tiny, clients, phase, fault):
    poison, client = 4242, clients["vllm"]
    expected = generated(tiny.network, PROMPT, 150)

    def spoil(_, __, inputs, output):  # after the pass, so that the cache is left dirty
        hit = (inputs["input_ids"] == poison).any(dim=1)
        if hit.any() and fault == "raises":
            raise RuntimeError("poisoned")
        output.logits[hit] = torch.nan

    with tiny.network.register_forward_hook(spoil, with_kwargs=True):
        healthy = client.start(PROMPT, 150)
        first = next(healthy)
        with refused("The model failed", grpc.StatusCode.INTERNAL):
            client.ids([poison] if phase == "prompt" else [9] * 30, logit_bias={poison: 100})
        assert streamed_ids([first, *healthy]) == expected
