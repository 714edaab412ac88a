"""Pipeline parallelism together with the other dimensions."""

import pytest

from tests.training.test_pipeline import (
    Critic,
    changing,
    check_auxiliary_loss,
    check_evaluation,
    check_little_training,
    check_weights_too,
    check_with,
    contrast_loss,
    critic_loss,
    deep,
    gpt2,
)
from tests.training.test_pipeline_failures import check_bad_steps


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_with_zero(ranks, stage):
    def run():
        check_weights_too(gpt2, changing(), pp_size=2, zero_stage=stage, micro_batch_size=2)
        check_weights_too(deep, pp_size=2, pp_chunks=2, zero_stage=stage, activation_checkpointing="full")
        if stage in (0, 3):
            check_little_training(pp_chunks=2, zero_stage=stage)
            check_bad_steps(zero_stage=stage)
            check_evaluation(zero_stage=stage)
            check_with(critic_loss, Critic, pp_size=2, zero_stage=stage)
            check_with(contrast_loss, pp_size=2, zero_stage=stage)

    ranks(4).run(run)


@pytest.mark.slow
@pytest.mark.parametrize("dimension", ["tp_size", "sp_size"])
def test_with_shared_rows(ranks, dimension):
    def run():
        check_weights_too(gpt2, changing(), pp_size=2, micro_batch_size=3, **{dimension: 2})
        check_with(contrast_loss, pp_size=2, pp_chunks=2, micro_batch_size=3, **{dimension: 2})
        check_auxiliary_loss(**{dimension: 2})
        check_bad_steps(micro_batch_size=3, **{dimension: 2})

    ranks(4).run(run)


@pytest.mark.slow
def test_with_data_ranks_that_share_an_auxiliary_loss(ranks):
    ranks(4).run(lambda: [check_auxiliary_loss(ep_size=size) for size in (1, 2)])


@pytest.mark.slow
def test_data_tensor_and_pipeline_together(ranks):
    def run():
        check_weights_too(gpt2, pp_size=2, tp_size=2, zero_stage=1)
        check_weights_too(deep, pp_size=2, tp_size=2, zero_stage=3)

    ranks(8).run(run)
