import hashlib

import numpy as np

from fedsmear.protocol import digests
from fedsmear.protocol.digests import digest, shared_digests


def test_shared_digests_are_sha256_whatever_came_before():
    data, changing = np.arange(6, dtype=np.int32).tobytes(), np.arange(6, dtype=np.int32)
    whole = np.frombuffer(data, np.int32)
    with shared_digests():
        for number in range(20):
            changing[0] = number
            passing = np.frombuffer(changing.tobytes(), np.int32)  # whose address the next may get
            for header in (b"one", b"other"):
                for array in (whole, whole[::-1], whole[:3], whole.reshape(2, 3).T, changing, passing):
                    assert digest(header, [array]) == hashlib.sha256(header + array.tobytes()).hexdigest()


def test_the_same_bytes_are_read_once_only_while_digests_are_shared(monkeypatch):
    reads, data = [], bytes(8)
    monkeypatch.setattr(digests, "_sha256", lambda *given: reads.append(given))
    with shared_digests():
        for _ in range(3):
            digest(b"", [np.frombuffer(data).reshape(1, 1)])
    assert len(reads) == 1
    digest(b"", [np.frombuffer(data)])
    assert len(reads) == 2
