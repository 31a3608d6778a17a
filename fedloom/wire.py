"""Packs requests and replies into Flower's records, and back."""

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel

from fedloom.messages import Instructions, Reply, Report, Request
from fedloom.tensors import Tensors

MESSAGE_TYPE = "query.fedloom"

_BFLOAT16 = "bfloat16"


def to_array_record(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: _to_array(tensor) for name, tensor in tensors.items()})


def from_array_record(record: ArrayRecord) -> Tensors:
    # Sorted, so that nothing downstream depends on the order in which a sender listed them.
    return {name: _from_array(record[name]) for name in sorted(record)}


def pack_request(request: Request) -> RecordDict:
    return _pack(request.instructions, request.tensors)


def unpack_request(content: RecordDict) -> Request:
    header, tensors = _unpack(content)
    return Request(Instructions.model_validate_json(header), tensors)


def pack_reply(reply: Reply) -> RecordDict:
    return _pack(reply.report, reply.tensors)


def unpack_reply(content: RecordDict) -> Reply:
    header, tensors = _unpack(content)
    return Reply(Report.model_validate_json(header), tensors)


def _pack(header: BaseModel, tensors: Tensors) -> RecordDict:
    # As JSON, because a ConfigRecord holds neither None nor nested tables.
    text = header.model_dump_json(exclude_none=True)
    return RecordDict({"header": ConfigRecord({"json": text}), "arrays": to_array_record(tensors)})


def _unpack(content: RecordDict) -> tuple[str, Tensors]:
    header = str(content.config_records["header"]["json"])
    return header, from_array_record(content.array_records["arrays"])


def _to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype != torch.bfloat16:
        return Array(tensor.detach().cpu().contiguous().numpy())
    # NumPy has no bfloat16, so its bits travel as int16.
    array = Array(tensor.detach().cpu().contiguous().view(torch.int16).numpy())
    array.dtype = _BFLOAT16
    return array


def _from_array(array: Array) -> torch.Tensor:
    tensor = torch.tensor(array.numpy())
    return tensor.view(torch.bfloat16) if array.dtype == _BFLOAT16 else tensor
