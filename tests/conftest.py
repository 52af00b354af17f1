import pytest
import torch
from rapt_attn import _native


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=["cpu", "simulator", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test on each target, giving the device to put tensors on."""
    if request.param != "simulator":
        yield request.param
        return
    if not hasattr(_native, "use_simulator"):
        pytest.skip("needs a build with the cargo feature `simulator`")
    _native.use_simulator(True)
    yield "cpu"
    _native.use_simulator(False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
