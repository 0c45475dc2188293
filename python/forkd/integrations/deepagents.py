"""A backend for Deep Agents: `create_deep_agent(backend=ForkdSandbox(sandbox))`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from typing_extensions import Self, Unpack

from forkd._calls import StrPath
from forkd._definition import define
from forkd._errors import GuestFileNotFoundError, GuestOSError, InvalidRequestError
from forkd._options import SpawnOptions
from forkd._process_calls import shell_status
from forkd._sync.environment import Environment
from forkd._sync.sandbox import Sandbox

_ERROR_OF = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    InvalidRequestError: "invalid_path",
}
_FILE_ERRORS = (GuestFileNotFoundError, GuestOSError, InvalidRequestError)
# For a command whose caller names none.
_TIMEOUT_SECS = 30 * 60


class ForkdSandbox(BaseSandbox):
    """Works in a sandbox, or in one service of its stack. Leaving its `with` block kills that."""

    def __init__(self, sandbox: Sandbox, *, service: str | None = None) -> None:
        self.sandbox = sandbox
        self._service = service

    @classmethod
    def create(
        cls,
        tag: str | None = None,
        *,
        image: str | None = None,
        dockerfile: StrPath | None = None,
        compose: StrPath | None = None,
        service: str | None = None,
        **options: Unpack[SpawnOptions],
    ) -> Self:
        """Start a sandbox of a snapshot, or of what is built first unless it has been."""
        definition, rest = define(tag, image, dockerfile, compose, options)
        sandbox = Environment(definition).spawn(**rest)
        sandbox.timeout = _TIMEOUT_SECS
        return cls(sandbox, service=service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.sandbox.__exit__(*failure)

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        result = self.sandbox.commands.run(f"exec 2>&1\n{command}", timeout, service=self._service)
        output = result.stdout + result.stderr
        if result.timed_out:
            output += f"\nThe command timed out after {timeout or self.sandbox.timeout} s."
        return ExecuteResponse(output, shell_status(result.exit_code), result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, "invalid_path")
        try:
            self.sandbox.files.write(path, content, service=self._service)
        except _FILE_ERRORS as error:
            return FileUploadResponse(path, _name_of(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            content = self.sandbox.files.read_bytes(path, service=self._service)
        except _FILE_ERRORS as error:
            return FileDownloadResponse(path, error=_name_of(error))
        return FileDownloadResponse(path, content)


def _name_of(error: Exception) -> str:
    return next((name for kind, name in _ERROR_OF.items() if isinstance(error, kind)), str(error))
