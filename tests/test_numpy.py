import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import paginate, qkv

DTYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}


def to_numpy(tensor):
    return tensor.float().numpy().astype(DTYPES[tensor.dtype])


@pytest.fixture
def arrays():
    return [to_numpy(x) for x in qkv(dtype=torch.float32)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_give_what_tensors_give(dtype):
    tensors, mask, used = qkv(dtype=dtype), torch.rand(37, 53) < 0.8, torch.tensor([20, 53])
    expected = ra.attention(*tensors, mask=mask, seqused_k=used, return_lse=True)
    results = ra.attention(*map(to_numpy, tensors), mask=mask.numpy(), seqused_k=used.numpy(), return_lse=True)
    for result, tensor in zip(results, expected, strict=True):
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, to_numpy(tensor), strict=True)


FORMS = {
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "negative strides": lambda x: np.flip(np.flip(x).copy()),
    "column-major": np.asfortranarray,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_array(arrays, form):
    np.testing.assert_array_equal(ra.attention(*map(form, arrays)), ra.attention(*arrays), strict=True)


def test_out_and_out_dtype(arrays):
    halves = [x.astype(np.float16) for x in arrays]
    out = np.flip(np.empty_like(arrays[0]))
    assert ra.attention(*halves, out=out, scale=np.float32(0.5), causal=np.True_) is out
    np.testing.assert_array_equal(out, ra.attention(*halves, out_dtype=np.float32, scale=0.5, causal=True), strict=True)


def test_a_plan_on_pages_sees_later_changes_to_its_arrays():
    q, k, v = qkv(dtype=torch.float32)
    table, *caches = (x.numpy() for x in paginate([53, 53], 16, k, v))
    # This one has to be copied for each run.
    used = np.array([53, 53], np.dtype(np.int32).newbyteorder())
    plan = ra.plan(q.numpy(), *caches, page_table=table, seqused_k=used, return_lse=True)
    used[0] = 20
    lse = np.empty((2, 4, 37), np.float32)
    out, written = plan.run(-q.numpy(), lse=lse, workspace=np.empty(plan.workspace_size, np.uint8))
    plan.check()
    assert written is lse
    torch.testing.assert_close(
        (torch.tensor(out), torch.tensor(lse)),
        ra.attention(-q, k, v, seqused_k=torch.tensor([20, 53]), return_lse=True),
    )


def test_append_and_merge_give_what_they_give_on_tensors():
    def step(q, k, v, k_new, v_new, cos, sin, used):
        q = ra.append(k, v, k_new, v_new, q=q, cos=cos, sin=sin, seqused_k=used)
        parts = [ra.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(20), slice(20, None))]
        return k, v, *ra.merge(*zip(*parts, strict=True))

    tensors = [*qkv(queries=2), *qkv(keys=2)[1:], *torch.rand(2, 53, 8)]
    arrays = step(*map(to_numpy, tensors), np.array([53, 9]))
    for array, tensor in zip(arrays, step(*tensors, torch.tensor([53, 9])), strict=True):
        np.testing.assert_array_equal(array, to_numpy(tensor), strict=True)


def test_bad_arrays(arrays):
    q, k, v = arrays
    with pytest.raises(ValueError, match="out must be writeable"):
        ra.attention(q, k, v, out=FORMS["read-only"](q.copy()))
    with pytest.raises(ValueError, match="q has dtype float64"):
        ra.attention(*(x.astype(np.float64) for x in arrays))
    with pytest.raises(TypeError, match="v must be a dense tensor of numbers"):
        ra.attention(q, k, v.astype(object))
    for other in (torch.from_numpy(k), np.ma.masked_less(k, 0)):
        with pytest.raises(TypeError, match="k must be a plain numpy"):
            ra.attention(q, other, v)


def test_only_the_framework_in_use_is_imported():
    script = """if True:
        import sys, rapt_attn
        assert not {"numpy", "torch", "transformers"} & set(sys.modules)
        import numpy
        rapt_attn.attention(*numpy.ones((3, 1, 2, 1, 8), "float32"))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
