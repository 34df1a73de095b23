from collections import UserDict

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from haltwise import HaltwiseError
from haltwise.core.processes import Processes
from haltwise.training.batches import Batches


def first_batch(data, rank):
    return next(Batches(data, 3, 0, Processes(torch.device("cpu"), rank, size=2)).starting_at(0))


def test_processes_share_tensors_texts_and_mappings_by_row():
    batch = UserDict(ids=torch.arange(3)), ["a", "b", "c"], torch.tensor(0.5)
    (tokens, texts, scalar), share = first_batch([batch], rank=1)
    assert (tokens["ids"].tolist(), texts, scalar.item(), share) == ([1, 2], ["b", "c"], 0.5, 2 / 3)


def test_a_process_loads_only_its_own_rows_of_a_dataset():
    assert first_batch(DataLoader(range(6), 4, collate_fn=sum), rank=1) == (2 + 3, 0.5)


def test_a_shuffled_epoch_never_ends_in_a_lone_row():
    alone = Processes(torch.device("cpu"))
    assert [Batches((torch.ones(rows),), 4, 0, alone).per_epoch for rows in (1, 8, 9, 10)] == [1, 2, 2, 3]


def test_what_cannot_be_shared_is_refused():
    with pytest.raises(HaltwiseError, match=r"lengths are \[2, 3\]"):
        first_batch([(torch.ones(2), torch.ones(3))], rank=0)
    with pytest.raises(HaltwiseError, match="Remove the DistributedSampler"):
        first_batch(DataLoader(range(6), sampler=DistributedSampler(range(6), 2, 0)), rank=0)
