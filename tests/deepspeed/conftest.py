import pytest
import torch.distributed as dist


@pytest.fixture
def alone():
    """`initialize` gives a lone process a group, which other tests do not expect."""
    if dist.is_initialized():
        dist.destroy_process_group()
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
