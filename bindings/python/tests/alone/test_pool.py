import gc

import pytest
import torch

from outrigger.torch import empty, is_pooled


@pytest.mark.parametrize("size", [(), (0,), (3, 0), (5,), (2, 3), ((2, 3),), (torch.Size([4]),)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.bool])
def test_it_is_like_torchs(size, dtype):
    ours, theirs = empty(*size, dtype=dtype), torch.empty(*size or [()], dtype=dtype)
    assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), theirs.dtype)
    assert is_pooled(ours) == (ours.numel() > 0) and not is_pooled(theirs)


def test_memory_lives_as_long_as_any_view():
    view = empty(1000).fill_(3)[500:]
    gc.collect()
    empty(1000).fill_(4)
    assert is_pooled(view) and not is_pooled(view.clone()) and (view == 3).all()


def test_memory_is_given_back():
    assert len({empty(1 << 20).data_ptr() for _ in range(20)}) == 1


def test_it_can_be_trained():
    weight = empty(3, requires_grad=True)
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("size", "error"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ((1 << 50,), MemoryError),
        ((1 << 70,), MemoryError),
    ],
)
def test_a_bad_size_is_refused(size, error):
    with pytest.raises(error):
        empty(*size)
