"""A rank's memory at the fullest moment of a step with Adam. Each term counts tensors that training makes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from zoo.ops.training.loss import CHUNK_BYTES, FEW_CHUNKS
from zoo.parallel.layout import Sizes
from zoo.planning.job import Choice, Job
from zoo.planning.shapes import Block, Part, Shapes
from zoo.training.offload.shards import AHEAD_BYTES
from zoo.training.offload.transfers import BEHIND_BYTES, STREAM_BYTES

FLOAT = 4  # bytes of the masters, their gradients, each of Adam's moments, and the residual stream
MATRICES = 4  # about, of a block's size. Without FSDP2 each one's gradient is added to the sum at once


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: float  # the masters
    gradients: float
    optimizer: float
    gathered: float  # whole weights in the compute type
    activations: float
    loss: float  # a chunk of logits, and the head's gradient that is summed over the chunks
    allocator: float
    process: float

    @property
    def total(self) -> float:
        return sum(vars(self).values())


class Pool(NamedTuple):
    """Weights that ZeRO treats alike."""

    weights: int
    holders: int
    shard_size: int


def pools(part: Part, choice: Choice, job: Job) -> tuple[Pool, Pool]:
    """All but the experts, and the experts."""
    holders, ep = choice.zero_ranks(job), choice.sizes.ep
    return (
        Pool(part.weights, holders, choice.shard_size),
        Pool(part.expert_weights, holders // ep, choice.shard_size // math.gcd(choice.shard_size, ep)),
    )


def own_weights(part: Part, choice: Choice, job: Job) -> float:
    """Those whose masters this rank keeps."""
    return sum(pool.weights / pool.shard_size for pool in pools(part, choice, job))


def offloaded(shapes: Shapes, part: Part, choice: Choice, job: Job) -> float:
    """Bytes on the host or the disk."""
    state = 4 * FLOAT * own_weights(part, choice, job) * (choice.offload != "none")
    return state + moved_activations(shapes, part, choice, job) * _in_pipeline(part.index, choice, job)


def moved_activations(shapes: Shapes, part: Part, choice: Choice, job: Job) -> float:
    """Bytes of a micro-batch that leave the device and come back."""
    return _of_blocks(shapes, part, choice, job)[0] if choice.offloads_activations else 0


def probe_memory(shapes: Shapes) -> float:
    """Before anything is split: the weights outside of the blocks, and one block with two sets of gradients."""
    return FLOAT * sum(whole.outer_weights + 3 * whole.largest_block for whole in shapes.parts(Sizes()) or ())


def peak_memory(shapes: Shapes, part: Part, choice: Choice, job: Job) -> Memory:
    """Activations fall while gradients grow, so the peak lies at an end of a backward pass."""
    is_sharded, own = choice.is_sharded(job), own_weights(part, choice, job)
    stage, size = (choice.stage, job.dtype.itemsize) if is_sharded else (0, FLOAT)  # `size`: of a weight as it is used
    resident = FLOAT * own * (choice.offload == "none")
    whole, unit = part.weights + part.expert_weights, part.largest_block
    # Stage 3 holds the block that runs, and fetches the next.
    gathered = size * (0 if stage == 0 else whole if stage < 3 else part.outer_weights + min(2, part.depth) * unit)

    # Gradients that stay until the step. They are there from the start if they add up, or lie in DDP's buckets.
    summed = FLOAT * whole if stage < 2 else resident
    per_table_weight = FLOAT if stage < 2 else resident / own / choice.shard_size
    adds_up = choice.micro_batches(job) > 1 or (stage == 0 and choice.zero_ranks(job) > 1)
    at_start, at_end = (summed, summed) if adds_up else (0, summed - per_table_weight * part.outer_weights)
    # A block's fresh gradients. FSDP2 keeps the float32 copy that it reduces until it makes the next.
    in_flight = unit * (size + FLOAT * (stage >= 2)) if stage else FLOAT * unit / MATRICES * adds_up
    # The head's gradient waits for that of a tied embedding, and in stage 1 for the end of the pass.
    waits = (part.is_tied and part.embedding) or stage == 1
    of_head = part.head * (size if waits else per_table_weight * (not adds_up))
    # At the end, fresh gradients of the tables lie beside those that they are added or converted to.
    is_beside = adds_up or stage >= 2 or size != FLOAT
    tables = 1 + (part.is_tied and choice.sizes.tp > 1 and part.head > 0)
    of_tables = size * part.embedding * (tables - (not is_beside)) + FLOAT * unit * (stage > 0)

    kept, waiting, working = _activations(shapes, part, choice, job)
    past_head = kept - _head_activations(shapes, part, choice, job)
    moments = [  # gradients, activations, loss
        (at_start, waiting + kept, _loss(shapes, part, choice, job, size)),
        (at_start + of_head + in_flight, waiting + past_head + working, 0),
        (at_end + of_head + in_flight, waiting + past_head / max(1, part.depth) + working, 0),
        (summed + of_tables, waiting, 0),
    ]
    gradients, activations, loss = max(moments, key=sum)
    allocator = job.hardware.slack * (3 * resident + gathered + gradients + activations + loss)
    process = job.hardware.process
    if choice.offload == "disk" and job.hardware.name == "cpu":
        process += min(STREAM_BYTES + BEHIND_BYTES + AHEAD_BYTES, 4 * FLOAT * own)
    return Memory(resident, gradients, 2 * resident, gathered, activations, loss, allocator, process)


def _activations(shapes: Shapes, part: Part, choice: Choice, job: Job) -> tuple[float, float, float]:
    """What a micro-batch keeps; what the pipeline holds beside that; and what one block's backward pass adds."""
    residual = _residual(shapes, choice, job)
    kept, working = _of_blocks(shapes, part, choice, job)
    if choice.offloads_activations:
        kept /= max(1, part.depth)
    kept += _head_activations(shapes, part, choice, job)
    # A stage keeps what it has sent. torch makes a buffer beforehand for each message of the step that it will get.
    kept += residual * choice.chunks * (choice.sizes.pp > 1)
    buffers = residual * messages(part, choice, job)
    return kept, kept * (_in_pipeline(part.index, choice, job) - 1) + buffers, working


def messages(part: Part, choice: Choice, job: Job) -> int:
    """Those that a pipeline rank gets in a step, and sends. A schedule has at least a micro-batch for each rank."""
    borders = 2 * choice.chunks - (part.index == 0) - (part.index == choice.sizes.pp - 1)
    return borders * max(choice.micro_batches(job), choice.sizes.pp)


def _residual(shapes: Shapes, choice: Choice, job: Job) -> float:
    return FLOAT * shapes.width * choice.micro_batch * job.tokens / (choice.sizes.sp * choice.sizes.tp)


def _head_activations(shapes: Shapes, part: Part, choice: Choice, job: Job) -> float:
    """The last norm's input and output, and the loss's copy of its own rows and their gradient."""
    rows = job.dtype.itemsize * shapes.width * choice.micro_batch * job.tokens * (1 + 2 / choice.sizes.sp)
    return _residual(shapes, choice, job) + rows if part.head else 0


def _of_blocks(shapes: Shapes, part: Part, choice: Choice, job: Job) -> tuple[float, float]:
    """What they save for the backward pass, and the most that this pass adds within one."""
    residual, kept, working = _residual(shapes, choice, job), 0.0, 0.0
    for block, count in part.blocks:
        around, mlp, mlp_gradients = _block(block, shapes.width, choice, job)
        if choice.tile:
            share = min(1.0, choice.tile * choice.sizes.sp / (choice.micro_batch * job.tokens))
            mlp, mlp_gradients = share * mlp, share * mlp_gradients
        keeps_mlp = choice.checkpointing != "selective" and not choice.tile
        stays = residual if choice.checkpointing == "full" else around + mlp * keeps_mlp
        kept += count * stays
        working = max(working, around + mlp - stays + mlp_gradients + 2 * residual)
    return kept, working


def _block(block: Block, width: int, choice: Choice, job: Job) -> tuple[float, float, float]:
    """What is kept outside of the MLP; what is kept inside; and what the MLP's backward pass adds."""
    sizes, size, tokens = choice.sizes, job.dtype.itemsize, choice.micro_batch * job.tokens
    wide = tokens / sizes.sp  # the rows around the projections
    around = FLOAT * width * block.norms * wide / sizes.tp + 2 * size * width * wide
    around += 2 * size * tokens * (block.attending_queries + block.attending_keys)  # with values and the output
    around += size * wide * block.queries * (sizes.sp > 1)  # the output again, once it is back by rows
    around += wide * (block.queries + block.keys) * (size * block.qkv_copies + FLOAT * block.has_head_norms)
    if not block.experts:
        features = size * wide * block.features  # before the activation, after it, and of any gate
        return around, (2 + block.is_gated) * features, (1 + block.is_gated) * features
    slots = wide * block.top_k  # a row for each choice, with its own copy of the input and its own output
    mlp = size * slots * (2 * width + 3 * block.features)
    return around + FLOAT * wide * block.experts, mlp, 2 * slots * max(size * block.features, FLOAT * width)


def _in_pipeline(index: int, choice: Choice, job: Job) -> float:
    """The micro-batches between their forward and their backward pass, under 1F1B or its interleaved form."""
    ranks, chunks = choice.sizes.pp, choice.chunks
    ahead = ranks - index if chunks == 1 else ((chunks - 1) * ranks + 2 * (ranks - 1 - index) + 1) / chunks
    return min(ahead, choice.micro_batches(job))


def _loss(shapes: Shapes, part: Part, choice: Choice, job: Job, weight_size: int) -> float:
    size, rows = job.dtype.itemsize, math.ceil(choice.micro_batch * job.tokens / choice.sizes.sp)
    limit = CHUNK_BYTES["cuda" if job.hardware.name == "gpu" else "cpu"]
    chunks = math.ceil(rows / max(1, limit // (shapes.vocabulary * size)))
    logits = size * math.ceil(rows / chunks) * shapes.vocabulary / choice.sizes.tp * (part.head > 0)
    rounded = size * part.head * (job.hardware.name == "gpu" and size < weight_size)  # cuBLAS takes one type
    if chunks <= FEW_CHUNKS:
        return weight_size * part.head + logits + rounded
    return FLOAT * part.head + max(logits + rounded, weight_size * part.head * (weight_size < FLOAT))
