import pytest
import torch
import torch.distributed as dist

import zoo
from tests.models import fuse, prompt, tiny
from tests.profiling.closed_form import block_flops, forward_flops
from tests.training.runs import assert_trains_fused, steady
from zoo.observe import collectives
from zoo.observe.meter import Meter

CPU = torch.device("cpu")


def _steps(layouts):
    results = []
    for options in layouts:
        engine, twin = (zoo.init_training(steady(), verify=False, **options) for _ in range(2))
        ids = torch.randint(2, 100, (2, 64), generator=torch.Generator().manual_seed(engine.dp_rank))
        batch = {"input_ids": ids, "labels": ids}
        with Meter(CPU, collectives=True) as meter:
            expected = twin.train_step(batch)
        with zoo.profile(engine, trace=False) as found:
            assert engine.train_step(batch) == expected
        assert zoo.report(engine).fallbacks == {}
        results.append((found, meter.take()))
    assert_trains_fused(engine)
    return results


def sizes(traffic):
    return {key: (each.calls, each.bytes) for key, each in traffic.items()}


def test_zero(ranks):
    config, once = steady().config, forward_flops(steady().config, 2, 64)
    for (replicated, _), (sharded, reading) in ranks(2).run(_steps, [{"zero_stage": 0}, {"zero_stage": 3}]):
        size = 4 * steady().num_parameters()
        for found in (replicated, sharded):
            assert found.flops == pytest.approx(3 * once, rel=0.02) and 4 * found.parameters == size
            assert found.modules["model.layers.1"].flops == 3 * block_flops(config, 2, 64)
            assert found.modules["model.layers.0.mlp.up_proj"].flops == 6 * 128 * 48 * 70
        assert replicated.collectives["all_reduce", "gloo"].bytes == pytest.approx(size, rel=0.02)
        assert sharded.collectives["reduce_scatter", "shared memory"].bytes == pytest.approx(size, rel=0.02)
        blocks = 4 * sharded.modules["model.layers"].parameters
        assert sharded.collectives["all_gather", "shared memory"].bytes == pytest.approx(size + blocks, rel=0.02)
        assert sharded.collectives["all_reduce", "gloo"].bytes < 1000
        assert sizes(reading.collectives) == sizes(sharded.collectives)
        assert all(each.seconds > 0 for each in reading.collectives.values())
        assert sharded.memory["optimizer"] == pytest.approx(replicated.memory["optimizer"] / 2, rel=0.02)
        assert size / 2 < sharded.memory["weights"] <= 1.52 * size


def test_other_layouts_share_the_flops(ranks):
    layouts = [{"pp_size": 2}, {"sp_size": 2}, {"tp_size": 2}]
    for options, *both in zip(layouts, *ranks(2).run(_steps, layouts), strict=True):
        total = sum(found.flops for found, _ in both)
        assert total == pytest.approx(3 * forward_flops(steady().config, 2, 64), rel=0.02), options
        names = {name for name, _ in both[0][0].collectives}
        assert {"pp_size": {"send", "recv"}, "sp_size": {"all_to_all"}, "tp_size": {"all_gather"}}[
            min(options)
        ] <= names


def _split_model():
    model, ids = fuse(tiny(), tp_size=2), prompt(2, 9)
    with zoo.profile(model, trace=False) as found:
        logits = model(ids).logits
    assert torch.equal(logits, model(ids).logits) and zoo.report(model).fallbacks == {}
    return found


def test_the_native_sum_of_a_split_model(ranks):
    both = ranks(2).run(_split_model)
    assert sum(found.flops for found in both) == forward_flops(tiny().config, 2, 9)
    sums = both[0].collectives["all_reduce", "shared memory"]
    assert sums.calls >= 5 and sums.bytes >= 5 * 4 * 18 * 48


def _exchanges():
    x, rank = torch.ones(6), dist.get_rank()
    with Meter(CPU, collectives=True) as meter:
        dist.all_reduce(x, async_op=True).wait()
        dist.all_gather([torch.empty(6), torch.empty(6)], x)
        dist.all_to_all_single(torch.empty(6), x)
        dist.broadcast(x.double(), 0)
        (dist.recv if rank else dist.send)(x, 1 - rank)
        dist.barrier()
    dist.all_reduce(x)
    found, again = meter.take().collectives, meter.take().collectives
    del meter
    return sizes(found), again, x.tolist(), list(collectives.receivers)


def test_each_collective_counts_its_whole_tensor(ranks):
    for rank, (found, again, x, receivers) in enumerate(ranks(2).run(_exchanges)):
        expected = {"all_reduce": 24, "all_gather": 48, "all_to_all": 24, "broadcast": 48, "barrier": 0}
        expected["recv" if rank else "send"] = 24
        assert found == {(name, "gloo"): (1, size) for name, size in expected.items()}
        assert (again, x, receivers) == ({}, [4.0] * 6, [])
