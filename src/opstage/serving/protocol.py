"""The protocol's inference request and response.

Nothing here awaits: the caller runs it on the event loop if it is small, and on a thread, with a
`claim`, if it is large.
"""

from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from opstage import _core
from opstage.device.values.arrays import Array, MisfitError
from opstage.errors import InvalidInputError
from opstage.serving import tensors
from opstage.serving.budget import SMALL, Buffer, Bytes, Claim
from opstage.serving.transport import JSON_SIZE, Answer
from opstage.values import Outputs, Signature, ValueInfo

T = TypeVar("T")

MAX_TENSORS = 4096
MAX_NAME = 4096
MAX_OUTLINE = 1 << 20
"""Of a request's JSON without its data and white space, which is read with the GIL held."""

_VALUE_SIZE = 16
"""About the bytes that a value takes in an answer."""
_BINARY = (b"content-type", b"application/octet-stream")
_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Count = Annotated[int, Meta(ge=0)]
_Name = Annotated[str, Meta(max_length=MAX_NAME)]


class _InputParameters(Struct, gc=False):
    binary_data_size: _Size | None = None
    shared_memory_region: str | None = None


class _Input(Struct, gc=False):
    name: _Name
    shape: Annotated[list[_Size], Meta(max_length=64)]
    datatype: str
    parameters: _InputParameters | None = None
    data: tuple[int, int] | None = None
    """Where it is in the body."""


class _OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _RequestedOutput(Struct, gc=False):
    name: _Name
    parameters: _OutputParameters | None = None


class Parameters(Struct, gc=False):
    """As in Triton's extensions, where 0 means that it is not given."""

    binary_data_output: bool = False
    priority: _Count | None = None
    timeout: _Count | None = None
    """In microseconds."""
    sequence_id: _Count | _Name | None = None
    sequence_start: bool = False
    sequence_end: bool = False

    @property
    def is_step(self) -> bool:
        return bool(self.sequence_id or self.sequence_start or self.sequence_end)


class Request(Struct, gc=False):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_RequestedOutput], Meta(max_length=MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: Parameters | None = None


_REQUEST = msgspec.json.Decoder(Request, strict=False)  # Some clients write a size as 2.0.
_encode = msgspec.json.Encoder().encode


def parse(body: Bytes, end: int, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(_core.outline_request(body, end, MAX_OUTLINE))
    except (_core.Error, msgspec.DecodeError, UnicodeError) as error:
        raise InvalidInputError(f"the request is not valid: {error}") from None


def read_request(
    body: Bytes, json_size: int | None, claim: Claim | None = None
) -> tuple[Request, dict[str, Array]]:
    """The request and its inputs. Binary data follows the first `json_size` bytes."""
    at = length = len(body)
    if json_size is not None:
        if not (at := json_size):
            raise InvalidInputError(
                "Inference-Header-Content-Length is 0, and this server takes no raw binary "
                "requests; put the JSON that describes the inputs before their data"
            )
        if at > length:
            raise InvalidInputError(
                f"Inference-Header-Content-Length is {at}, but the body has {length} bytes"
            )
    request, arrays = parse(body, at, _REQUEST), {}
    for tensor in request.inputs:
        name, dtype = tensor.name, tensors.DATATYPES.get(tensor.datatype)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if dtype is None or name in arrays or (tensor.data is None) == (size is None):
            raise InvalidInputError(f"input {name!r:.200} {_fault(tensor)}")
        try:
            if tensor.data:
                arrays[name] = tensors.from_json(body, tensor.data, dtype, tensor.shape, claim)
            elif size is None or at + size > length:
                raise MisfitError(
                    f"a binary_data_size of {size}, with {length - at} bytes left after the "
                    "Inference-Header-Content-Length and earlier inputs"
                )
            else:
                arrays[name] = tensors.from_binary(body, at, size, dtype, tensor.shape, claim)
                at += size
        except (MisfitError, _core.Error) as error:
            raise InvalidInputError(
                f"input {name!r:.200} is declared {tensor.datatype} {tensor.shape}, but has {error}"
            ) from None
    if at != length:
        raise InvalidInputError(f"the body ends with {length - at} bytes that no input claims")
    return request, arrays


def wanted_outputs(request: Request) -> list[str] | None:
    if not request.outputs:
        return None
    for output in request.outputs:
        given = output.parameters
        if given and (given.classification or given.shared_memory_region):
            extension = "classification" if given.classification else "shared memory"
            raise InvalidInputError(
                f"output {output.name!r:.200} asks for {extension}, which this server does not "
                "offer; ask for the tensor itself"
            )
    return [output.name for output in request.outputs]


def check_datatypes(inputs: dict[str, Array], signature: Signature) -> None:
    """Report a wrong type in the protocol's terms, rather than numpy's."""
    for info in signature.inputs:
        if info.name not in inputs:
            continue
        given = tensors.DATATYPE_OF[inputs[info.name].dtype]
        if info.dtype not in tensors.DATATYPE_OF:
            raise InvalidInputError(
                f"input {info.name!r} is {info.type}, which the protocol cannot carry"
            )
        if (wanted := tensors.datatype_of(info)) != given:
            raise InvalidInputError(f"input {info.name!r} wants datatype {wanted}, got {given}")


def is_small(outputs: Outputs) -> bool:
    """Whether they are all tensors, and make an answer of no more than about `SMALL` bytes."""
    size = 0
    for value in outputs.values():
        if type(value) is not np.ndarray or (size := size + _VALUE_SIZE * value.size) > SMALL:
            return False
        if value.dtype.hasobject:
            size += sum(map(len, value.ravel()))
    return size <= SMALL


async def make_tensors(outputs: Outputs) -> None:
    """Leave out the outputs that have no value, and put strings for those that are no tensors."""
    for key, value in list(outputs.items()):
        if value is None:
            del outputs[key]
        elif not isinstance(value, np.ndarray):
            outputs[key] = await tensors.as_strings(value)


def write_response(
    name: str, request: Request, outputs: Outputs, claim: Claim | None = None
) -> Answer:
    default = request.parameters is not None and request.parameters.binary_data_output
    binary, blocks = {}, []
    for output in request.outputs or ():
        if output.parameters and output.parameters.binary_data is not None:
            binary[output.name] = output.parameters.binary_data
    text = bytearray() if claim is None else Buffer(claim)
    before = _opening(name, outputs.version)
    for key, array in outputs.items():
        text.extend(before + _described(key, array.dtype, array.shape))
        if binary.get(key, default):
            blocks.append(block := tensors.to_binary(array, claim))
            text.extend(b'"parameters":{"binary_data_size":%d}' % len(block))
        else:
            text.extend(b'"data":')
            tensors.write(array, text)
        before = b"},"
    text.extend(b"}]" if outputs else before + b"]")
    text.extend(b"}" if request.id is None else b',"id":%b}' % _encode(request.id))
    body = text.view() if isinstance(text, Buffer) else text
    if not blocks:
        return Answer(200, body)
    return Answer(200, body, (_BINARY, (JSON_SIZE, b"%d" % len(body))), blocks)


def describe(info: ValueInfo) -> dict[str, Any]:
    """An entry of a model's metadata. The protocol cannot say that a rank is unknown."""
    shape = info.shape if info.kind == "tensor" and info.shape is not None else [None]
    return {
        "name": info.name,
        "datatype": tensors.datatype_of(info),
        "shape": [size if isinstance(size, int) else -1 for size in shape],
    }


@lru_cache(1024)
def _opening(name: str, version: int) -> bytes:
    return b'{"model_name":%b,"model_version":"%d","outputs":[' % (_encode(name), version)


@lru_cache(1024)
def _described(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """An output's JSON, up to its data."""
    if (datatype := tensors.DATATYPE_OF.get(dtype)) is None:
        raise InvalidInputError(
            f"output {name!r} is {dtype}, which the protocol cannot carry; ask for the other "
            "outputs by name"
        )
    return _encode({"name": name, "datatype": datatype, "shape": shape})[:-1] + b","


def _fault(tensor: _Input) -> str:
    given = tensor.parameters or _InputParameters()
    if tensor.datatype not in tensors.DATATYPES:
        return f"has datatype {tensor.datatype!r:.50}; use one of {', '.join(tensors.DATATYPES)}"
    if given.shared_memory_region:
        return "is in shared memory, which this server does not offer; send its data"
    if (tensor.data is None) == (given.binary_data_size is None):
        return "must have either data or a binary_data_size parameter, and not both"
    return "is given twice"
