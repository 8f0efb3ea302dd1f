"""Runs the real `Replica` around an engine that writes known text, in a process that can fail."""

import asyncio
import math

import aiohttp
import orjson

from headrace_core.errors import HeadraceError
from serve.api.errors import ApiError
from serve.api.request_context import EVENT_STREAM
from serve.api.sse import DONE, encode_event
from serve.engines.engine import EngineStats
from serve.protocol import DELIVERED_FIELD, ENGINE_HEALTH_PATH, resumable_after
from serve.replica.replica import Replica
from serve.replica.settings import ReplicaSettings

CAPACITY = 16
_SUDDEN_EXIT_S = 0.25  # as docs/reliability.md has it
_FAILED_LINGER_S = 1.5


def word(weights, question, index):
    """Returns a token's text, which shows whose it is and where it belongs."""
    return f"{weights}.{question}.{index} "


def _finish(step):
    if not step.done():
        step.set_result(None)


class Engine:
    """Implements `Engine`. A request says how long its answer is, and whether it is poison."""

    name, needs_weights, notes, adapters = "simulated", False, (), ()
    chat, kv_cache_tokens, capacity = True, 0, CAPACITY
    context_tokens = 0

    def __init__(self, process, start_s):
        self._process, self._start_s = process, start_s
        self._is_dead = False
        self._steps = {}  # a future for each step under way

    def crash(self):
        self._is_dead = True
        self._process.mark_death()
        for step in self._steps:
            _finish(step)

    async def prepare(self):
        pass

    async def load(self, folder):
        await asyncio.sleep(self._start_s)

    async def stats(self):
        if self._is_dead:
            raise HeadraceError("the engine died")
        return EngineStats(busy=False, progress=0)

    async def is_alive(self):
        return not self._is_dead

    async def stop(self):
        pass

    async def respond(self, ctx):
        fields = orjson.loads(ctx.body)
        question, tokens, weights = fields["prompt"], fields["max_tokens"], self._process.weights
        self._process.witness(question)
        if "kills_after_s" in fields:
            await self._step(fields["kills_after_s"])
            self._process.world.kills[question] += 1
            self.crash()
        first = len(fields.get(DELIVERED_FIELD, {}).get("token_ids", ()))
        if not fields["stream"]:
            await self._step(tokens * fields["token_s"])
            text = "".join(word(weights, question, index) for index in range(tokens))
            await ctx.send_response(200, orjson.dumps({"choices": [{"text": text}]}))
            return
        headers = [resumable_after(first)] if fields.get("n", 1) == 1 else []
        for index in range(first, tokens):
            await self._step(fields["token_s"])
            choice = {"text": word(weights, question, index), "token_ids": [index]}
            choice["finish_reason"] = "length" if index == tokens - 1 else None
            chunk = {"id": self._process.id, "created": 1, "choices": [choice]}
            if not ctx.status:
                await ctx.start_response(200, EVENT_STREAM, headers)
            await ctx.write(encode_event(orjson.dumps(chunk)))
        await ctx.end(encode_event(DONE))

    async def _step(self, seconds):
        if not self._is_dead:
            loop = asyncio.get_running_loop()
            step = loop.create_future()
            self._steps[step] = loop.call_later(seconds, _finish, step)
            try:
                await step
            finally:
                self._steps.pop(step).cancel()
        if self._is_dead:
            raise ApiError(502, "The engine stopped before it had answered.")


class Process:
    """One replica's process, as the network and the fleet see it."""

    def __init__(self, world, id, spec):
        self.world, self.id, self.spec, self.weights = world, id, spec, spec.storage_uri
        self.started_s, self.died_s = world.now_s(), math.inf
        self.frozen_since_s, self.delay_s = math.inf, 0
        self.has_exited = False
        self.connections = {}
        self.engine = Engine(self, world.rng.uniform(2, 8))
        settings = ReplicaSettings(self.weights, spec.served_name, drain_timeout_s=spec.timeout_s)
        self.replica, self.stop = Replica(self.engine, settings), asyncio.Event()
        self._running = asyncio.Event()
        self._running.set()
        self._task = world.spawn(self._run())
        world.network.servers[id] = self

    def accept(self, connection, ctx):
        self.connections[connection] = task = self.world.spawn(self._handle(ctx))
        task.add_done_callback(lambda _: self.connections.pop(connection, None))

    async def get(self, path):
        await self.transmit()
        if self.has_exited:
            raise aiohttp.ServerDisconnectedError
        return 503 if path == ENGINE_HEALTH_PATH and await self.replica.has_crashed() else 200, b""

    async def transmit(self):
        if self.delay_s:
            await asyncio.sleep(self.delay_s)
        await self._running.wait()

    def witness(self, question):
        """Notes that a request has reached the engine, and when."""
        self.world.ran_on.setdefault(question, []).append((self, self.world.now_s()))

    def mark_death(self):
        self.died_s = min(self.died_s, self.world.now_s())

    def freeze(self):
        self.frozen_since_s = min(self.frozen_since_s, self.world.now_s())
        self._running.clear()

    def thaw(self):
        if self.died_s == math.inf or self.replica.phase == "failed":
            self.frozen_since_s = math.inf
            self._running.set()

    def kill(self):
        """Stops it at once. Its sockets close a moment later, and accept until then."""
        self.mark_death()
        self.freeze()
        asyncio.get_running_loop().call_later(self.world.rng.uniform(0, 0.03), self._exit)

    async def _handle(self, ctx):
        await self.transmit()
        await ctx.run(self.replica.handle)

    async def _run(self):
        try:
            await self.replica.run(self.stop)
        except HeadraceError:
            await asyncio.sleep(_FAILED_LINGER_S)
        await self.transmit()
        await asyncio.sleep(self.delay_s)  # for the last answers
        self._exit()

    def _exit(self):
        self.has_exited = True
        self.world.network.servers.pop(self.id, None)
        for connection, task in list(self.connections.items()):
            if asyncio.get_running_loop().time() - connection.sent_s <= _SUDDEN_EXIT_S:
                question = orjson.loads(connection.sent)["prompt"]
                self.world.sudden_exits.setdefault(question, []).append(self.died_s)
            connection.lose(self.world.rng)
            task.cancel()
        self._task.cancel()
        self._running.set()
