"""vLLM on a rank of a gang other than the first, where it has workers and no server."""

from pathlib import Path

from serve.engines.engine import Activity
from serve.engines.vllm.engine import VllmEngine, serve_arguments


class VllmFollower(VllmEngine):
    async def load(self, folder: Path) -> None:
        """There is nothing to wait for: the leader is ready only once this vLLM has joined."""
        await self._starter.serve(serve_arguments(folder, self._socket, self._settings))

    async def activity(self) -> Activity:
        await self._require_alive()
        return Activity(busy=False, progress=0)
