"""PyTorch as a consumer of a `Buffer`."""

import torch

import hetmem


def test_a_tensor_keeps_the_bytes_of_a_released_buffer_alive():
    pool = hetmem.Pool("host")
    with pool.alloc(4096) as buffer:
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
    assert pool.stats().live_bytes == tensor.nbytes
    del tensor
    assert pool.stats().live_bytes == 0
