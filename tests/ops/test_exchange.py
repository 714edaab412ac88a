"""The ops of tensor parallelism. Threads stand in for the ranks, so that the sanitizers see the mailboxes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import zoo
from zoo import ops
from zoo.ops.backends import cpu_backend
from zoo.ops.team import MAILBOX_BYTES
from zoo.parallel.split import even_spans


def on_ranks(isa, size, work, timeout=60):
    mailboxes = torch.zeros(size, MAILBOX_BYTES // 8, dtype=torch.int64)

    def run(rank):
        torch.set_num_threads(1)
        with ops.using(cpu_backend(isa)):
            return work(ops.Team(rank, size, None, timeout, contextlib.nullcontext, mailboxes))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@given(size=st.integers(2, 4), rows=st.sampled_from([1, 3, 40]), total=st.sampled_from([4, 37, 5003]))
def test_sums_gathers_and_lookups(isa, size, rows, total):
    parts, spans, ids = torch.randn(size, rows, total), even_spans(total, size), torch.randint(total, (9,))

    def work(team):
        start, stop = spans[team.rank]
        gathered = ops.all_reduce(parts[0, :, start:stop].contiguous(), team, start, total)
        looked_up = ops.all_reduce(ops.embed(ids, parts[0].t()[start:stop].contiguous(), first=start), team)
        return ops.all_reduce(parts[team.rank], team), gathered, looked_up

    expected = sum(parts[1:], parts[0]), parts[0], F.embedding(ids, parts[0].t())
    for found in on_ranks(isa, size, work):
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(("widths", "message"), [((3, 4), "is running something else"), ((3, 0), "did not answer")])
def test_a_rank_that_is_out_of_step(widths, message):
    def work(team):
        return widths[team.rank] and ops.all_reduce(torch.ones(1, widths[team.rank]), team)

    with pytest.raises(zoo.ZooError, match=f"Rank 1 .* {message}"):
        on_ranks("portable", 2, work, timeout=0.2 if 0 in widths else 60)
