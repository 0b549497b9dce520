"""A packet as Flower's records: its JSON, and named arrays as raw bytes. No pickle."""

from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsmear.protocol.messages import (
    Packet,
)

MESSAGE_TYPE = "query"
DTYPES = {"<f4", "<f8", "<i2", "<i4", "<i8", "|u1"}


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
