"""Run by scripts/test in an environment that has only NumPy and a fresh install."""

import sys
from pathlib import Path

import numpy as np
import rapt_attn as ra

package = Path(ra.__file__).parent
assert package.is_relative_to(Path(sys.prefix)), package
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()

# Equal scores make each causal row the mean of the values so far.
values = np.random.default_rng(0).random((1, 5, 2, 8), np.float32)
means = values.cumsum(1) / np.arange(1, 6)[:, None, None]
np.testing.assert_allclose(ra.attention(0 * values, values, values, causal=True), means, rtol=1e-6)
print(f"rapt-attn {ra.__version__} works")
