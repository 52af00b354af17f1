"""Times Rapt against the other attention implementations installed: `python -m rapt_attn.bench`."""
