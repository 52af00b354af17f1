"""Serving the drop-ins under their peers' names."""

import subprocess
import sys
from importlib import import_module, metadata, util
from types import ModuleType

import pytest
import torch.nn.functional as F
from rapt_attn.dropin import install
from rapt_attn.dropin._peers import PEERS

SCRIPT = """
import sys, importlib.util, neighbour
print(__name__, sys.argv[1:], importlib.util.find_spec("flash_attn").origin.split("rapt_attn")[-1][1:7])
sys.exit(3)
"""


def test_names_and_versions_are_served_until_restored():
    path, sdpa = list(sys.meta_path), F.scaled_dot_product_attention
    with install():
        assert F.scaled_dot_product_attention is not sdpa
        for name in [*PEERS, "flash_attn.bert_padding"]:
            assert util.find_spec(name) is not None
            assert import_module(name) is import_module(f"rapt_attn.dropin.{name}")
        assert metadata.version("flash_attn") == import_module("flash_attn").__version__
        assert metadata.version("flash_attn_3") == "3.0.0"
        with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.cute"):
            import_module("flash_attn.cute")
    assert (sys.meta_path, F.scaled_dot_product_attention) == (path, sdpa)
    assert not [name for name in sys.modules if name.split(".")[0] in PEERS]


def test_bad_names_and_late_calls_change_nothing(monkeypatch):
    path, sdpa = list(sys.meta_path), F.scaled_dot_product_attention
    with pytest.raises(ValueError, match="'jax'"):
        install("jax")
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    with pytest.raises(RuntimeError, match="flash_attn has been imported"):
        install()
    with install("flash_attn_interface"):
        assert F.scaled_dot_product_attention is sdpa
    assert sys.meta_path == path


@pytest.mark.parametrize("is_module", [False, True])
def test_the_command_runs_a_program_as_python_would(tmp_path, is_module):
    (tmp_path / "program.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    program = ["-m", "program"] if is_module else [tmp_path / "program.py"]
    command = [sys.executable, "-m", "rapt_attn.dropin", "--only", "flash_attn", *program, "--only", "-m", "x"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path if is_module else None)
    assert (result.returncode, result.stdout) == (3, "__main__ ['--only', '-m', 'x'] dropin\n"), result.stderr
