import numpy as np

from fedsmear.server.opened_sums import OpenedSum
from fedsmear.tasks.classification.requests import Validate


def test_only_the_last_rounds_sum_is_kept_and_a_damaged_one_is_asked_again(tmp_path):
    first, second = (OpenedSum(tmp_path, Validate(member=0, round=number), {}) for number in (1, 2))
    for opened in (first, second):
        opened.keep({"images": np.array(7)})
    total = second.recall()["images"]
    assert first.recall() is None and (total.shape, total) == ((), 7)
    (file,) = (tmp_path / "sums").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert second.recall() is None
