"""Sends one request through a gateway's ASGI handler, and judges how it ended."""

import asyncio

import orjson

from serve.api.apis.completions import Completions
from serve.api.request_context import RequestContext
from serve.api.sse import DONE, event_data
from serve.gateway.memory_budget import REQUEST_BYTES, RESERVATION, Account, Reservation
from tests.simulation.process import word

_MAX_STALE_S = 60  # for how long a gateway's routes may lag
_TOGETHER_S = 0.1


class Client:
    def __init__(self, world, gateway, fields, leaves_after_s=None):
        self._world, self._gateway, self._fields = world, gateway, fields
        self._leaves_after_s = leaves_after_s
        self._began_s = world.now_s()
        self._unsent = orjson.dumps(fields)
        self._status, self._body, self._ends = 0, b"", 0
        self._left = asyncio.Event()

    async def ask(self):
        """Returns how the request ended. Raises `AssertionError` if the docs do not allow that."""
        if self._leaves_after_s is not None:
            asyncio.get_running_loop().call_later(self._leaves_after_s, self._left.set)
        reservation = Reservation(self._gateway.router.budget, self._left.set)
        scope = {"method": "POST", "path": "/v1/completions", "headers": []}
        scope["state"] = {RESERVATION: reservation}
        try:
            assert reservation.grow(REQUEST_BYTES, Account(""))
            ctx = RequestContext(Completions(), scope, self._receive, self._send)
            await ctx.run(self._gateway.proxy.handle)
        finally:
            reservation.close()
        if self._left.is_set() and not self._ends:
            return "left"
        assert self._ends == 1, f"it ended {self._ends} times"
        return self._judge()

    async def _receive(self):
        if body := self._unsent:
            self._unsent = b""
            return {"type": "http.request", "body": body}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        assert not self._ends, "something was sent after its end"
        if message["type"] == "http.response.start":
            assert not self._status, "it got two statuses"
            self._status = message["status"]
        else:
            self._body += message["body"]
            self._ends += not message.get("more_body")

    def _judge(self):
        is_stream = self._fields["stream"] and self._status == 200
        *parts, last = event_data(self._body) if is_stream else [self._body]
        chunks = [orjson.loads(part) for part in (parts if last == DONE else [*parts, last])]
        error = chunks.pop()["error"] if "error" in chunks[-1] else None
        assert error or last == DONE or not is_stream, "it stopped silently"
        assert len({chunk.get("id") for chunk in chunks}) <= 1, "it has several ids"
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        weights, question = text.partition(".")[0], self._fields["prompt"]
        whole = "".join(word(weights, question, i) for i in range(self._fields["max_tokens"]))
        if not error:
            assert text == whole, f"its text is {text!r}"
            return "answered"
        assert whole.startswith(text), f"its text is {text!r}"
        return self._judge_error(error, weights)

    def _judge_error(self, error, weights):
        world, fields, code = self._world, self._fields, error["code"]
        ran_on = world.ran_on.get(fields["prompt"], [])
        deaths = sum(process.died_s <= world.now_s() for process, _ in ran_on)
        if "kills_after_s" in fields and code in ("poison_request", "replica_failed"):
            return f"poison, killed {world.kills[fields['prompt']]}"
        # A killed replica accepts for a moment, so a request need not have run there. Replicas
        # that die together are one fault, which must cost no request.
        exits_s = world.sudden_exits.get(fields["prompt"], [0])
        if code == "poison_request" and max(exits_s) - min(exits_s) > _TOGETHER_S:
            return "taken for poison"
        if code == "poison_request" and deaths >= 2:
            process, arrived_s = ran_on[-1]
            assert arrived_s <= process.died_s, "it was blamed for a crash that came before it"
            return "taken for poison"
        if code == "stream_cut" and fields.get("n"):
            return "cut, of a kind that is not resumed"
        since_s = self._began_s - _MAX_STALE_S
        if code == "stream_cut" and world.weights_since(fields["model"], since_s) != {weights}:
            return "cut, in a rollout of other weights"
        if code in ("replica_failed", "stream_cut") and (deaths >= 4 or len(ran_on) >= 10):
            return "out of retries"
        assert code in ("queue_full", "no_free_gpus"), f"{error}, after {len(ran_on)} attempts"
        return code
