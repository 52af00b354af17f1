"""Bad arguments raise an error that names them."""

import inspect

import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import qkv

Q, K, V = qkv()
FREED = K.clone()
FREED.untyped_storage().resize_(0)

BAD = [
    ({"q": [1.0]}, TypeError, "q must be a torch.Tensor or a numpy.ndarray, not list"),
    ({"k": None}, TypeError, "k must be a tensor, not None"),
    ({"k": np.zeros(K.shape)}, TypeError, "k must be a torch.Tensor, as q is, not ndarray"),
    ({"seqused_k": [3, 4]}, TypeError, "seqused_k must be a torch.Tensor"),
    ({"causal": "no"}, TypeError, "causal must be a bool, not str"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a float or None, not Tensor"),
    ({"layout": 1}, TypeError, "layout must be a str"),
    ({"out_dtype": np.float32}, TypeError, "out_dtype must be a dtype of q's library"),
    ({"v": V.to_sparse()}, TypeError, "v must be a dense tensor"),
    ({"v": V.to("meta")}, TypeError, "v must be a dense tensor.*meta"),
    ({"layout": "sbhd"}, ValueError, 'layout is "sbhd"'),
    ({"align": "middle"}, ValueError, 'align is "middle"'),
    ({"scale": float("nan")}, ValueError, "scale is NaN"),
    ({"q": Q[0, 0]}, ValueError, r"q has shape \[4, 32\]"),
    ({"q": Q[None]}, ValueError, r"q has shape \[1, 2, 37, 4, 32\]"),
    ({"q": Q[..., :8]}, ValueError, "same head width"),
    ({"q": Q[:, :, :3]}, ValueError, "2 heads must divide q's 3"),
    ({"q": Q.double(), "k": K.double(), "v": V.double()}, ValueError, "q has dtype float64"),
    ({"k": K.half()}, ValueError, "k has dtype float16"),
    ({"k": K.view(torch.uint16)}, ValueError, "k has dtype torch.uint16"),
    ({"k": FREED}, ValueError, "k cannot be read: it has no memory"),
    ({"mask": torch.ones(37, 53)}, ValueError, "mask has dtype float32"),
    ({"bias": torch.ones(37, 52)}, ValueError, "bias has shape"),
    ({"seqused_k": torch.tensor([3, 54])}, ValueError, r"seqused_k\[1\] is 54"),
    ({"out_dtype": torch.int32}, ValueError, "out_dtype is int32"),
    ({"out_dtype": torch.float32, "out": Q.clone()}, ValueError, "out_dtype is float32, but out has dtype bfloat16"),
    ({"out": Q[:1].clone()}, ValueError, "out has shape"),
    ({"out": Q[:1].clone().expand_as(Q)}, ValueError, "overlap itself"),
    ({"out": Q}, ValueError, "out overlaps q"),
    ({"out": torch._neg_view(Q.clone())}, ValueError, "out is a lazily negated view"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        ra.attention(**{"q": Q, "k": K, "v": V} | arguments)


def test_every_option_is_documented_or_refused():
    parameters = inspect.signature(ra.attention).parameters
    not_built = [name for name in parameters if f"    {name}: " not in ra.attention.__doc__]
    assert "softcap" in not_built
    for name in not_built:
        with pytest.raises(NotImplementedError, match=f"does not support {name} yet"):
            ra.attention(Q, K, V, **{name: 1})


@pytest.mark.cuda
def test_mixed_devices():
    with pytest.raises(ValueError, match="k is on cpu, but q is on cuda:0"):
        ra.attention(Q.cuda(), K, V.cuda())
