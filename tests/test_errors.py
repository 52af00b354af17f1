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
    ({"k": np.zeros(K.shape)}, TypeError, "k must be a torch.Tensor, as the first tensor is, not ndarray"),
    ({"seqused_k": [3, 4]}, TypeError, "seqused_k must be a torch.Tensor"),
    ({"causal": "no"}, TypeError, "causal must be a bool, not str"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a float or None, not Tensor"),
    ({"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
    ({"dq": Q}, TypeError, "unexpected keyword argument 'dq'"),
    ({"layout": 1}, TypeError, "layout must be a str"),
    ({"out_dtype": np.float32}, TypeError, "out_dtype must be a dtype of q's library"),
    ({"v": V.to_sparse()}, TypeError, "v must be a dense tensor"),
    ({"v": V.to("meta")}, TypeError, "v must be a dense tensor.*meta"),
    ({"dropout": "half"}, TypeError, "dropout must be a float or None, not str"),
    ({"dropout": 0.5, "seed": 1.5}, TypeError, "seed must be a torch.Tensor"),
    ({"deterministic": "yes"}, TypeError, "deterministic must be a bool, not str"),
    ({"dropout": 1.5}, ValueError, "dropout is 1.5, but must be from 0 to 1"),
    ({"dropout": 0.5, "seed": 2**64}, ValueError, "must fit in 64 bits"),
    ({"dropout": 0.5, "seed": torch.tensor([1, 2])}, ValueError, r"seed has shape \[2\]"),
    ({"dropout": 0.5, "seed": torch.tensor(1.0)}, ValueError, "seed has dtype float32"),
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


OUT, STATS = ra.attention(Q, K, V, return_stats=True)

BAD_BACKWARD = [
    ({"dout": None}, TypeError, "dout must be a tensor, not None"),
    ({"k": None}, TypeError, "k must be a tensor, not None"),
    ({"wrt": "qk"}, TypeError, "wrt must be a collection of names"),
    ({"wrt": ["mask"]}, ValueError, "wrt holds 'mask'"),
    ({"wrt": ["bias"]}, ValueError, "the call has no bias"),
    ({"dbias": torch.zeros(53)}, ValueError, "dbias was asked for, but the call has no bias"),
    ({"stats": None}, ValueError, "stats is missing"),
    ({"stats": STATS[..., 0]}, ValueError, r"stats has shape \[2, 4, 37\], but must be \[2, 4, 37, 2\]"),
    ({"dout": OUT[:1]}, ValueError, "dout has shape"),
    ({"dout": OUT.half()}, ValueError, "dout has dtype float16"),
    ({"dlse": STATS}, ValueError, "dlse has shape"),
    ({"dropout": 0.5}, ValueError, "seed is missing"),
    ({"dk": K}, ValueError, "dk overlaps k"),
    ({"dk": K[:1].clone().expand_as(K)}, ValueError, "dk has shape .* overlap itself"),
    (dict.fromkeys(["dk", "dv"], K.clone()), ValueError, "dk overlaps dv"),
    ({"dq": Q.clone().requires_grad_()}, NotImplementedError, "cannot be passed while autograd"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_BACKWARD, ids=[row[2] for row in BAD_BACKWARD])
def test_bad_argument_of_backward(arguments, error, message):
    with pytest.raises(error, match=message):
        ra.backward(**{"dout": OUT, "q": Q, "k": K, "v": V, "out": OUT, "stats": STATS} | arguments)


@pytest.mark.parametrize(
    ("qkv", "axis", "error", "message"),
    [
        ([1.0], 0, TypeError, "qkv must be a torch.Tensor"),
        (Q, None, TypeError, "axis must be an int"),
        (Q, "heads", TypeError, "axis must be an int"),
        (Q, -3, ValueError, "must have an axis -3 of size 3"),
        (Q, 4, ValueError, "must have an axis 4 of size 3"),
    ],
)
def test_bad_packing(qkv, axis, error, message):
    with pytest.raises(error, match=message):
        ra.attention_qkv(qkv, axis=axis)


def test_every_option_is_documented_or_refused():
    parameters = inspect.signature(ra.attention).parameters
    not_built = [name for name in parameters if f"    {name}: " not in ra.attention.__doc__]
    assert "descale" in not_built
    for name in not_built:
        with pytest.raises(NotImplementedError, match=f"does not support {name} yet"):
            ra.attention(Q, K, V, **{name: 1})


@pytest.mark.cuda
def test_mixed_devices():
    with pytest.raises(ValueError, match="k is on cpu, but q is on cuda:0"):
        ra.attention(Q.cuda(), K, V.cuda())
