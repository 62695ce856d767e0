"""The protocol's inference request and response."""

import codecs
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from anyio.lowlevel import checkpoint
from msgspec import Meta, Raw, Struct

from opstage.device.values.arrays import Array, MisfitError
from opstage.errors import InvalidInputError
from opstage.serving import tensors
from opstage.serving.json_text import PIECE, quote_non_finite
from opstage.values import Outputs, Signature, ValueInfo

T = TypeVar("T")

MAX_TENSORS = 4096
_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _InputParameters(Struct, gc=False):
    binary_data_size: _Size | None = None
    shared_memory_region: str | None = None


class _Input(Struct, gc=False):
    name: str
    shape: Annotated[list[_Size], Meta(max_length=64)]
    datatype: str
    parameters: _InputParameters | None = None
    data: Raw = Raw()


class _OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class _RequestedOutput(Struct, gc=False):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(Struct, gc=False):
    binary_data_output: bool = False


class Request(Struct, gc=False):
    inputs: Annotated[list[_Input], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_RequestedOutput], Meta(max_length=MAX_TENSORS)] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


class _Output(Struct, gc=False, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, int] | None = None
    data: Raw | None = None


class _Response(Struct, gc=False, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[_Output]
    id: str | None = None


_REQUEST = msgspec.json.Decoder(Request, strict=False)  # Some clients write a size as 2.0.
_encode = msgspec.json.Encoder().encode


def parse(text: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(text.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInputError(f"the request is not valid: {error}") from None


async def read_request(body: bytes, json_size: int | None) -> tuple[Request, dict[str, Array]]:
    """The request and its inputs. Binary data follows the first `json_size` bytes."""
    at = len(body) if json_size is None else json_size
    if json_size == 0:
        raise InvalidInputError(
            "Inference-Header-Content-Length is 0, and this server takes no raw binary requests; "
            "put the JSON that describes the inputs before their data"
        )
    if at > len(body):
        raise InvalidInputError(
            f"Inference-Header-Content-Length is {at}, but the body has {len(body)} bytes"
        )
    request, arrays = await _parse_request(body[:at]), {}
    for tensor in request.inputs:
        dtype = tensors.DATATYPES.get(tensor.datatype)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if dtype is None or tensor.name in arrays or bool(tensor.data) != (size is None):
            raise InvalidInputError(f"input {tensor.name!r:.200} {_fault(tensor)}")
        try:
            if size is None:
                array = await tensors.from_json(tensor.data, dtype, tensor.shape)
            elif at + size > len(body):
                raise MisfitError(
                    f"a binary_data_size of {size}, with {len(body) - at} bytes left after the "
                    "Inference-Header-Content-Length and earlier inputs"
                )
            else:
                array = await tensors.from_binary(body[at : at + size], dtype, tensor.shape)
                at += size
        except (MisfitError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidInputError(
                f"input {tensor.name!r:.200} is declared {tensor.datatype} {tensor.shape}, "
                f"but has {error}"
            ) from None
        arrays[tensor.name] = array
        if len(body) > PIECE:
            await checkpoint()
    if at != len(body):
        raise InvalidInputError(f"the body ends with {len(body) - at} bytes that no input claims")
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


def check_datatypes(request: Request, signature: Signature) -> None:
    """Report a wrong type in the protocol's terms, rather than numpy's."""
    known = {info.name: info for info in signature.inputs}
    for tensor in request.inputs:
        if (info := known.get(tensor.name)) is None:
            continue
        if info.dtype not in tensors.DATATYPE_OF:
            raise InvalidInputError(
                f"input {info.name!r} is {info.type}, which the protocol cannot carry"
            )
        if (wanted := tensors.datatype_of(info)) != tensor.datatype:
            raise InvalidInputError(
                f"input {info.name!r} wants datatype {wanted}, got {tensor.datatype}"
            )


async def write_response(name: str, request: Request, outputs: Outputs) -> list[bytes]:
    """The response's JSON, then the data of each binary output."""
    default = request.parameters is not None and request.parameters.binary_data_output
    binary, described, blocks = {}, [], []
    for output in request.outputs or ():
        if output.parameters and output.parameters.binary_data is not None:
            binary[output.name] = output.parameters.binary_data
    for key, value in outputs.items():
        if value is None:
            continue
        array = value if isinstance(value, np.ndarray) else await tensors.as_strings(value)
        if (datatype := tensors.DATATYPE_OF.get(array.dtype)) is None:
            raise InvalidInputError(
                f"output {key!r} is {array.dtype}, which the protocol cannot carry; ask for the "
                "other outputs by name"
            )
        if binary.get(key, default):
            blocks.append(block := await tensors.to_binary(array))
            described.append(_Output(key, datatype, array.shape, {"binary_data_size": len(block)}))
        else:
            described.append(
                _Output(key, datatype, array.shape, None, await tensors.to_json(array))
            )
    return [_encode(_Response(name, str(outputs.version), described, request.id)), *blocks]


def describe(info: ValueInfo) -> dict[str, Any]:
    """An entry of a model's metadata. The protocol cannot say that a rank is unknown."""
    shape = info.shape if info.kind == "tensor" and info.shape is not None else [None]
    return {
        "name": info.name,
        "datatype": tensors.datatype_of(info),
        "shape": [size if isinstance(size, int) else -1 for size in shape],
    }


async def _parse_request(text: bytes) -> Request:
    try:
        return parse(text, _REQUEST)
    except InvalidInputError:
        if b"NaN" not in text and b"Infinity" not in text:
            raise
    return parse(await quote_non_finite(text), _REQUEST)


def _fault(tensor: _Input) -> str:
    given = tensor.parameters or _InputParameters()
    if tensor.datatype not in tensors.DATATYPES:
        return f"has datatype {tensor.datatype!r:.50}; use one of {', '.join(tensors.DATATYPES)}"
    if given.shared_memory_region:
        return "is in shared memory, which this server does not offer; send its data"
    if bool(tensor.data) != (given.binary_data_size is None):
        return "must have either data or a binary_data_size parameter, and not both"
    return "is given twice"
