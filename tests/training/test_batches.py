"""What counts as a batch."""

import pytest

from zoo.errors import InputError
from zoo.training.batches import count_rows


def test_a_tokenizers_lists_are_told_from_an_empty_batch():
    with pytest.raises(InputError, match="return_tensors"):
        count_rows({"input_ids": [[1, 2]], "labels": [[1, 2]]})
    with pytest.raises(InputError, match="no rows"):
        count_rows({"input_ids": []})
