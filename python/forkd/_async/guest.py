"""The part of a sandbox that works inside the guest."""

from collections.abc import Callable
from typing import Any

from forkd import _calls, _process_calls
from forkd._async.client import AsyncClient, OnText
from forkd._async.commands import AsyncCommands
from forkd._async.files import AsyncFiles
from forkd._async.handle import OnOutput
from forkd._async.outbox import AsyncOutbox
from forkd._async.ports import AsyncPorts
from forkd._async.process import AsyncEvaluation
from forkd._async.shell import AsyncShell
from forkd._asyncio.starting import opening
from forkd._attempts import Transcript
from forkd._errors import EvalError
from forkd._functions import Parcel, value_of
from forkd._results import EvalResult
from forkd._wire import Call, Json


class AsyncGuest:
    def __init__(self, client: AsyncClient, sandbox_id: str, timeout: float) -> None:
        self.id = sandbox_id
        self.timeout = timeout
        self._path = _calls.sandbox_path(sandbox_id)
        self.commands = AsyncCommands(self)
        self.files = AsyncFiles(client, self._path)
        self.ports = AsyncPorts(client, self._path)
        self.outbox = AsyncOutbox(client, self._path)
        self._client = client
        # With one, calls are streamed, so that it has the output of one that never returns.
        self._transcript: Transcript | None = None

    def shell(
        self, name: str = "main", *, user: str | None = None, service: str | None = None
    ) -> AsyncShell:
        """The shell session of that name, user and service. Its first command starts it."""
        return AsyncShell(self.commands, name, user, service)

    async def value(self, code: str, timeout: float | None = None) -> Any:
        """Like `eval`, but return the final expression as data: numbers, containers, arrays."""
        return value_of(await self._evaluate(code, timeout))

    async def call(
        self, function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Any:
        """Run a local function in the warm interpreter, and return its result as `value` does.

        What it refers to goes with it. Its exception is raised here, with the guest's traceback.
        """
        parcel = Parcel(function)
        code = parcel.call(parcel.arguments(args, kwargs))
        return parcel.result(await self._evaluate(code, None, f"{parcel.name}(…)"))

    async def _evaluate(
        self, code: str, timeout: float | None, title: str | None = None
    ) -> EvalResult:
        limit = self.timeout if timeout is None else timeout
        call = _process_calls.evaluate(self.id, code, limit, as_value=True, title=title)
        return await self._client.send(call.then(_process_calls.eval_result))

    async def eval(self, code: str, timeout: float | None = None) -> str | None:
        """Run Python in the warm interpreter, whose variables last from call to call.

        Return the repr of a final expression, or None. Raise EvalError if the code does
        not finish well.
        """
        reply = await self.run_code(code, timeout)
        if reply.error is not None:
            raise EvalError(reply)
        return reply.result

    async def run_code(
        self,
        code: str,
        timeout: float | None = None,
        *,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_output: OnOutput | None = None,
    ) -> EvalResult:
        """Like `eval`, but return what it printed and displayed, and any error, as well.

        The callbacks get the same as it happens.
        """
        limit = self.timeout if timeout is None else timeout
        if all(each is None for each in (on_stdout, on_stderr, on_output, self._transcript)):
            call = _process_calls.evaluate(self.id, code, limit)
            return await self._client.send(call.then(_process_calls.eval_result))
        async with await self.start_code(code, limit) as running:
            return await running.wait(on_stdout=on_stdout, on_stderr=on_stderr, on_output=on_output)

    @opening
    async def start_code(self, code: str, timeout: float | None = None) -> AsyncEvaluation:
        """Start Python in the warm interpreter, by default with no time limit. Iterate or wait."""
        return await AsyncEvaluation._start(self, code=code, timeout_secs=timeout)

    async def ping(self) -> dict[str, Any]:
        """Ask the guest whether it is there."""
        return await self._post("/ping")

    async def _post(self, route: str, body: Json | None = None) -> Json:
        return await self._client.send(Call("POST", self._path + route, body, long=True))
