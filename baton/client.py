"""A synchronous client for Baton's gRPC service.

    with Client("127.0.0.1:50051") as client:
        for response in client.stream([{"role": "user", "content": "Hello"}], max_tokens=64):
            print(response.text, end="")

Requests and responses are the messages of proto/baton/v1/inference.proto.
"""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import grpc

from baton.errors import BatonError, OverloadedError, RequestError, UnavailableError
from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | pb.Chat


class Client:
    """Its methods raise RequestError, OverloadedError or UnavailableError, and BatonError for any other failure."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
    ) -> None:
        """`timeout` is the number of seconds that one whole call may take. `api_key` defaults to BATON_API_KEY.

        `tls` trusts the usual authorities. `ca_file` turns TLS on, and trusts the certificates in that PEM file.
        """
        options = [("grpc.max_receive_message_length", -1)]
        if tls or ca_file:
            credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        key = (os.environ.get("BATON_API_KEY", "") if api_key is None else api_key).strip()
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._stub = InferenceStub(self._channel)
        self._timeout = timeout

    def stream(self, prompt: Prompt, **options: Any) -> Generator[pb.GenerateResponse, None, None]:
        """Yield a reply piece by piece. Closing the generator stops generation.

        `prompt` is text, token ids, messages, or a `Chat` with tools and chat options.
        `options` are the other fields of `GenerateRequest`, such as `max_tokens` and `temperature`.
        """
        request = pb.GenerateRequest(**_input(prompt), **options)
        call = self._stub.Generate(request, timeout=self._timeout, metadata=self._metadata)
        try:
            with _baton_errors():
                yield from call
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, **options: Any) -> pb.GenerateResponse:
        """The whole reply as one response. For several choices, use `stream`."""
        if options.get("n") not in (None, 1):
            raise RequestError("n", "generate returns one choice; use stream for several")
        whole = pb.GenerateResponse()
        text, reasoning = [], []
        for response in self.stream(prompt, **options):
            whole.MergeFrom(response)
            text.append(response.text)
            reasoning.append(response.reasoning_content)
        whole.text, whole.reasoning_content = "".join(text), "".join(reasoning)
        return whole

    def cluster(self) -> pb.GetClusterResponse:
        """The served model, its workers, and whether it is ready."""
        with _baton_errors():
            return self._stub.GetCluster(pb.GetClusterRequest(), timeout=self._timeout, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _input(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, pb.Chat):
        return {"chat": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"chat": {"messages": prompt}}
    return {"token_ids": {"ids": prompt}}


@contextmanager
def _baton_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        call = cast(grpc.Call, error)
        details = call.details()
        match call.code():
            case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.NOT_FOUND:
                field, _, problem = details.partition(": ")
                raise RequestError(field, problem) from error
            case grpc.StatusCode.RESOURCE_EXHAUSTED if any(key == "retry-after" for key, _ in call.trailing_metadata()):
                raise OverloadedError(details) from error
            case grpc.StatusCode.RESOURCE_EXHAUSTED:  # gRPC's own refusal of a message that is too large
                raise RequestError("request", details) from error
            case grpc.StatusCode.UNAVAILABLE:
                raise UnavailableError(details) from error
            case code:
                raise BatonError(f"{code.name}: {details}") from error
