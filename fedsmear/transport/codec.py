"""A packet as Flower's records, and a message as the objects that cross the network. No pickle.

Between machines, Flower sends a message as a tree of small objects, each named by its hash.
"""

import json
from collections.abc import Mapping
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message as MessageHeader
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_head_values_from_object_content,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedsmear.errors import Refusal
from fedsmear.protocol.messages import Packet

MESSAGE_TYPE = "query"
DTYPES = {"<f4", "<f8", "<i2", "<i4", "<i8", "|u1"}
MEGABYTE = 2**20
OBJECT_MEGABYTES = 5  # the size at which Flower cuts arrays
SMALL_OBJECTS = 64  # records, JSON and the ends of arrays


def to_records(packet: Packet) -> RecordDict:
    """The content of a Flower message."""
    arrays = {
        name: Array(dtype=array.dtype.str, shape=array.shape, stype="raw", data=array.tobytes())
        for name, array in packet.arrays.items()
    }
    return RecordDict({"letter": ConfigRecord({"json": packet.text}), "arrays": ArrayRecord(arrays)})


def from_records(content: RecordDict) -> Packet:
    """The packet in a Flower message, with read-only views of its arrays."""
    arrays = {}
    for name, array in content.array_records["arrays"].items():
        if array.dtype not in DTYPES:
            raise ValueError("unknown array type")
        arrays[name] = np.frombuffer(array.data, dtype=array.dtype).reshape(array.shape)
    return Packet(cast(str, content.config_records["letter"]["json"]), arrays)


class TooLarge(Refusal):
    """A message is beyond the receiver's max_message_mb."""

    def __init__(self, megabytes: int) -> None:
        super().__init__(f"a message is larger than the limit of {megabytes} MB (max_message_mb)")


def serialize(message: Message) -> tuple[MessageHeader, ObjectTree, dict[str, InflatableObject]]:
    """A message's header, tree and objects. It also gives the message its id, which is its hash."""
    with no_object_id_recompute():
        message.metadata.__dict__["_message_id"] = message.object_id
        return (
            message_to_proto(remove_content_from_message(message)),
            get_object_tree(message),
            get_all_nested_objects(message),
        )


def object_ids(tree: ObjectTree) -> list[str]:
    """The distinct objects of a tree, the root last."""
    return list(dict.fromkeys(node.object_id for node in iterate_object_tree(tree)))


def check_announced_size(tree: ObjectTree, megabytes: int) -> None:
    """Raises `TooLarge` from the number of objects alone, before any is transferred."""
    if len(object_ids(tree)) > megabytes // OBJECT_MEGABYTES + SMALL_OBJECTS:
        raise TooLarge(megabytes)


def deserialize(message_id: str, contents: dict[str, bytes], megabytes: int) -> Message:
    """The message that the objects make, within the size limit. It empties `contents`, to hold less memory."""
    if _full_size(contents) > megabytes * MEGABYTE:
        raise TooLarge(megabytes)
    message = cast(Message, inflate_object_from_contents(message_id, contents))
    message.metadata.__dict__["_message_id"] = message_id
    return message


def _full_size(contents: Mapping[str, bytes]) -> int:
    """The inflated bytes. An array may name one piece many times, and so far exceed what was transferred."""
    size = 0
    for content in contents.values():
        kind, children, length = get_object_head_values_from_object_content(content)
        if kind == "Array":
            size += sum(len(contents[children[index]]) for index in json.loads(content[-length:])["arraychunk_ids"])
        elif kind != "ArrayChunk":
            size += length
    return size
