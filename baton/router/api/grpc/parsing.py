"""Parses a request once its wire format shows that it is within the limits.

Protobuf's parser holds the GIL, and two bytes on the wire can become a message of a hundred bytes in memory.
"""

from collections.abc import Iterator
from typing import cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from baton.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api import limits
from baton.router.api.failures import TooLargeError

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_UNCHECKED_BYTES = 2**16
_PIECE_BYTES = 2**18
_VARINT_CONTINUATIONS = bytes(range(0x80, 0x100))
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))
_JSON_FIELDS = ("json_schema", "chat_template_kwargs", "parameters")
_NOT_JSON_MARKS = bytes(set(range(0x100)) - set(b",[{"))


def parse_request(data: bytes, max_length: int) -> pb.GenerateRequest:
    try:
        if len(data) > _UNCHECKED_BYTES:
            _WireCheck(data, max_length).check_message(cast(Descriptor, pb.GenerateRequest.DESCRIPTOR), 0, len(data))
        return pb.GenerateRequest.FromString(data)
    except DecodeError:
        raise RequestError("request", "is not a valid GenerateRequest") from None


class _WireCheck:
    def __init__(self, data: bytes, max_length: int) -> None:
        self._data = data
        self._max_length = max_length
        self._values = 0
        self._token_ids = 0

    def check_message(self, message: Descriptor, start: int, end: int) -> None:
        for number, start_of_value, end_of_value in self._delimited_fields(start, end):
            if field := message.fields_by_number.get(number):
                self._check_field(field, start_of_value, end_of_value)

    def _check_field(self, field: FieldDescriptor, start: int, end: int) -> None:
        if field.message_type:
            self.check_message(field.message_type, start, end)
        elif field.name == "ids":
            self._token_ids += self._count(start, end, but=_VARINT_CONTINUATIONS)
            if self._token_ids > self._max_length:
                problem = f"the maximum context length is {self._max_length} tokens and the prompt has"
                raise RequestError("token_ids", f"{problem} {self._token_ids}")
        elif field.type == FieldDescriptor.TYPE_UINT32:  # a packed list
            self._add_values(self._count(start, end, but=_VARINT_CONTINUATIONS))
        elif field.name in _JSON_FIELDS:
            self._add_values(self._count(start, end, but=_NOT_JSON_MARKS))
        elif field.type == FieldDescriptor.TYPE_STRING and end - start > limits.MAX_PROMPT_CHARACTERS:
            characters = self._count(start, end, but=_UTF8_CONTINUATIONS)
            if limits.MAX_PROMPT_CHARACTERS < characters < end - start:  # ASCII, such as base64, may be longer
                raise TooLargeError(field.name, f"is past the limit of {limits.MAX_PROMPT_CHARACTERS:,} characters")

    def _delimited_fields(self, at: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Count every field, and yield the number and the extent of those that have a length."""
        while at < end:
            self._add_values(1)
            tag, at = self._varint(at)
            wire_type = tag & 7
            if wire_type == _VARINT:
                _, at = self._varint(at)
            elif wire_type in (_FIXED_32, _FIXED_64):
                at += 4 if wire_type == _FIXED_32 else 8
            elif wire_type == _DELIMITED:
                length, at = self._varint(at)
                if at + length > end or tag >= 2**32:
                    raise DecodeError
                yield tag >> 3, at, at + length
                at += length
            else:
                raise DecodeError

    def _varint(self, at: int) -> tuple[int, int]:
        """The value, and where it ends."""
        value = 0
        for rank, byte in enumerate(self._data[at : at + 10]):
            value |= (byte & 0x7F) << 7 * rank
            if byte < 0x80:
                return value, at + rank + 1
        raise DecodeError

    def _count(self, start: int, end: int, *, but: bytes) -> int:
        pieces = (self._data[at : min(at + _PIECE_BYTES, end)] for at in range(start, end, _PIECE_BYTES))
        return sum(len(piece.translate(None, but)) for piece in pieces)

    def _add_values(self, count: int) -> None:
        self._values += count
        if self._values > limits.MAX_JSON_VALUES:
            problem = f"holds more than the limit of {limits.MAX_JSON_VALUES:,} values, not counting token ids"
            raise TooLargeError("request", problem)
