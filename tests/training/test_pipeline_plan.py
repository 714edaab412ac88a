"""Where a pipeline is cut, and what cannot be cut. Needs no ranks."""

import itertools

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tests.models import tiny
from zoo.errors import InputError, UnsupportedError
from zoo.training.config import read_settings
from zoo.training.parallel.placement import plan_placement
from zoo.training.pipeline.schedule import count_slots
from zoo.training.pipeline.stages import balanced_cuts


def planned(config, **options):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    return plan_placement(model, read_settings(None, options, options["pp_size"]))


@given(st.lists(st.integers(0, 30), min_size=2, max_size=9), st.data())
def test_no_other_cuts_make_the_costliest_stage_cheaper(costs, data):
    def costliest(cuts):
        return max(sum(costs[first:last]) for first, last in itertools.pairwise((0, *cuts, len(costs))))

    count = data.draw(st.integers(2, len(costs)))
    choices = list(itertools.combinations(range(1, len(costs)), count - 1))
    assert (cuts := balanced_cuts(tuple(costs), count)) in choices
    assert costliest(cuts) == min(map(costliest, choices))


@given(st.integers(1, 70), st.integers(2, 9), st.integers(1, 3))
def test_few_slots_are_idle(count, ranks, chunks):
    slots = count_slots(count, ranks, chunks)
    assert max(count, ranks) <= slots <= -(-count // ranks) * ranks


def test_the_head_counts_and_a_tied_table_is_on_both_ends():
    placement = planned(hf.GPT2Config(), pp_size=3)  # its head costs more than five of its twelve blocks
    assert placement.stages.blocks == (range(6), range(6, 12), range(12, 12))
    holders = {name.removeprefix("transformer."): holding.stages for name, holding in placement.by_name.items()}
    assert holders["wte.weight"] == holders["lm_head.weight"] == (0, 2)
    assert [holders[f"{name}.weight"] for name in ("wpe", "h.5.ln_1", "h.6.ln_1", "ln_f")] == [(0,), (0,), (1,), (2,)]


def test_ranks_take_chunks_in_turn_and_only_chosen_experts_cost():
    config = hf.MixtralConfig(num_hidden_layers=6)
    placement = planned(config, pp_size=2, pp_chunks=2, pp_cuts=[1, 3, 4])
    holders = [placement.by_name[f"model.layers.{index}.input_layernorm.weight"].stages for index in range(6)]
    assert holders == [(0,), (1,), (1,), (0,), (1,), (1,)]
    width = config.hidden_size
    assert placement.stages.costs[0] == width * (2.5 * width + 2 * 3 * config.intermediate_size + 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp_size": 13}, "13 stages, but this model has only 12 blocks"),
        ({"pp_size": 4, "pp_chunks": 4}, "16 stages"),
        *(({"pp_size": 3, "pp_cuts": cuts}, "needs 2 rising") for cuts in ([4], [5, 5], [6, 4], [4, 13])),
    ],
)
def test_stages_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        planned(hf.GPT2Config(), **options)


def test_only_a_lone_decoder_is_cut():
    import peft

    prompted = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    models = {"has 0": torch.nn.Linear(2, 2), "has 2": torch.nn.ModuleList([tiny(), tiny()]), "prompts": prompted}
    for message, model in models.items():
        with pytest.raises(UnsupportedError, match=message):
            plan_placement(model, read_settings(None, {"pp_size": 2}, 2))
