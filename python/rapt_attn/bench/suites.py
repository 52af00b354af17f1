"""The problems that are timed, as data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from random import Random

from .case import DTYPES, Case
from .functions import FUNCTIONS

_JITTER = 1.5
_MOST_BYTES = 20e9


@dataclass(frozen=True)
class Suite:
    """`listed` gives the usual cases. `drawn` gives fresh ones; without it, sizes are jittered."""

    listed: Callable[[], Iterator[Case]]
    drawn: Callable[[Random], Iterator[Case]] | None = None

    def cases(self, seed: int | None = None) -> list[Case]:
        if seed is None:
            return list(self.listed())
        rng = Random(f"seed {seed}")
        return list(self.drawn(rng) if self.drawn else _jittered(list(self.listed()), rng))


def _jittered(cases: list[Case], rng: Random) -> Iterator[Case]:
    """Each case with a batch and lengths near its own, inside the range that the suite spans."""

    def near(own: int, every: list[int]) -> int:
        low, high = max(min(every), own / _JITTER), min(max(every), own * _JITTER)
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    batches = [case.batch for case in cases]
    lengths = [length for case in cases for length in (case.sq, case.sk)]
    for case in cases:
        sq = near(case.sq, lengths)
        sk = sq if case.sq == case.sk else near(case.sk, lengths)
        yield replace(case, batch=near(case.batch, batches), sq=sq, sk=sk)


def _square(name: str, batch: int, tokens: int, heads: int, d: int) -> Case:
    return Case(name, batch, tokens, tokens, heads, heads, d)


def _long() -> Iterator[Case]:
    """Long-sequence training with Q, K and V in one tensor."""
    sizes = [(4, 4096), (2, 8192), (1, 16384), (1, 32768), (1, 65536)]
    for causal, (batch, tokens) in product((False, True), sizes):
        case = _square("qkv", batch, tokens, 16, 128)
        yield replace(case, causal=causal, layout="bs3hd", training=True)


def _prefill() -> Iterator[Case]:
    """One long prompt."""
    shapes = product((4096, 8192, 16384), (24, 32), (True, False), (64, 128, 256))
    for tokens, heads, causal, d in shapes:
        yield replace(_square("prompt", 1, tokens, heads, d), dtype="fp16", causal=causal)


def _sweep(rng: Random) -> Iterator[Case]:
    """Causal training on 40 log-uniform shapes of at most 1e9 elements a tensor."""

    def draw(low: int, high: int, step: int) -> int:
        return int((2 ** rng.uniform(low, high) + step - 1) // step) * step

    made = 0
    while made < 40:
        batch, heads, tokens, d = draw(0, 7, 1), draw(3, 6, 8), draw(7, 12, 256), draw(6, 7, 8)
        if batch * heads * tokens * d <= 1e9:
            case = _square(f"n{made:02}", batch, tokens, heads, d)
            yield replace(case, causal=True, layout="bhsd", training=True)
            made += 1


def _vision() -> Iterator[Case]:
    """Training on the (batch, tokens, heads, width) of vision and language models."""
    families = {
        "vit": [*product((384, 1024), (197,), (1,), (88, 80, 64))],
        "vit-huge": [(512, 197, 1, 80), *product((32,), (197,), (16,), (80, 64, 128))],
        "vit-giant": [(256, 197, 1, 88), *product((16,), (197,), (16,), (88, 64, 128))],
        "short": [(1024, 82, 8, 64), (150, 256, 16, 64), (64, 256, 12, 64)],
        "diffusion": [*product((1, 4), (4096, 16384), (16,), (40, 80))],
        "text": [(256, 4096, 16, 64), (8, 2048, 20, 128)],
        "llm": [
            *product((1, 2), (2048, 4096, 8192), (4, 8), (128,)),
            *product((16,), (128, 512, 1024), (16,), (16, 32, 64, 128, 160, 256)),
        ],
    }
    for name, shapes in families.items():
        for shape in shapes:
            yield replace(_square(name, *shape), dtype="fp16", training=True)


def _variants() -> Iterator[Case]:
    """The `vision` shapes with dropout, a dense bias, another dtype, a causal mask or shared key heads."""
    for c in _vision():
        if c.name == "llm":
            cases = [replace(c, name="bias-grad", bias="learnt"), replace(c, name="causal", causal=True)]
            cases += [replace(c, name="shared-keys", causal=True, hkv=n, dtype="bf16", training=False) for n in (1, 2)]
        else:
            choices = [
                replace(c, name="dropout", dropout=0.3),
                replace(c, name="bias", bias="constant"),
                replace(c, name="bias-grad", bias="learnt"),
                replace(c, name="bf16", dtype="bf16"),
                replace(c, name="fp32", dtype="fp32"),
            ]
            cases = [Random(str((c.batch, c.sq, c.hq, c.d))).choice(choices)]
        yield from (case for case in cases if case.bytes < _MOST_BYTES)


def _near(size: int, rng: Random | None) -> int:
    return round(size * _JITTER ** rng.uniform(-1, 1)) if rng else size


def _swin(rng: Random | None = None) -> Iterator[Case]:
    """Training on 128 images of 224 pixels in each stage of Swin-T and Swin-B. The last has no shifted windows."""
    for (name, heads), stage in product({"tiny": 3, "base": 4}.items(), range(4)):
        windows = 8 >> stage
        case = _square(name, _near(128, rng) * windows**2, 49, heads << stage, 32)
        yield replace(case, layout="bs3hd", bias="shared", shifted=windows if windows > 1 else 0, training=True)


def _window(rng: Random | None = None) -> Iterator[Case]:
    """Training with a window of 128 keys, behind the diagonal or around it."""
    for d, (name, window) in product((64, 128), {"behind": (127, 0), "around": (64, 64)}.items()):
        yield replace(_square(name, 4, _near(8192, rng), 16, d), window=window, causal=not window[1], training=True)


def _wide(rng: Random | None = None) -> Iterator[Case]:
    """Training with heads of 512: the one in a diffusion model's autoencoder, and a language model's."""
    for batch, tokens in [(8, 4096), (1, 16384)]:
        yield replace(_square("autoencoder", batch, _near(tokens, rng), 1, 512), training=True)
    for hkv, causal in [(16, False), (4, True)]:
        yield replace(_square("llm", 1, _near(8192, rng), 16, 512), hkv=hkv, causal=causal, training=True)


def _flex(rng: Random | None = None) -> Iterator[Case]:
    """Training with score and mask functions."""
    for d, name in product((64, 128), FUNCTIONS):
        yield replace(_square(name, 4, _near(4096, rng), 16, d), layout="bhsd", function=name, training=True)


def _varlen(rng: Random | None = None) -> Iterator[Case]:
    """Packed training batches: log-uniform lengths that add up to about 32k tokens."""
    ranges = {"short": (16, 512), "medium": (128, 4096), "skewed": (32, 16384)}
    for name, (low, high) in ranges.items():
        draw, lengths = (rng or Random(name)).random, [high]
        while sum(lengths) < 32768:
            lengths.append(int(low * (high / low) ** draw()))
        for hq, hkv, d, causal in [(32, 8, 128, True), (16, 16, 64, False)]:
            case = Case(name, len(lengths), high, high, hq, hkv, d, causal=causal)
            yield replace(case, layout="packed", lengths=tuple(lengths), training=True)


def _latency() -> Iterator[Case]:
    """Microsecond-sized inference calls from robotics and vision-language models."""
    cases = [
        Case("groot-dit-self", 1, 51, 51, 32, 32, 48),
        Case("groot-dit-cross", 1, 51, 1024, 32, 32, 48),
        Case("groot-n17-vit", 1, 256, 256, 16, 16, 64),
        Case("groot-siglip", 2, 256, 256, 16, 16, 72),
        Case("vl-vision", 1, 256, 256, 16, 16, 80),
        Case("gqa-decode", 1, 1, 512, 8, 2, 128),
        Case("gqa-short", 1, 16, 1024, 16, 4, 128),
        Case("vla-gqa", 1, 49, 2520, 24, 4, 128),
        Case("gqa-long-kv", 1, 64, 4096, 32, 8, 128),
        Case("qwen-causal", 1, 1024, 1024, 32, 8, 128, causal=True),
        Case("qwen36-causal", 1, 512, 512, 24, 4, 256, causal=True),
        Case("robot-policy", 1, 51, 867, 8, 1, 256, bias="mask"),
    ]
    return (replace(case, cold=True) for case in cases)


def _decode(rng: Random | None = None) -> Iterator[Case]:
    """One new token a sequence: a full contiguous cache, then shuffled pages with uneven lengths."""
    sizes = [(b, s, 32, 8) for b, s in product((1, 8, 64, 256), (1024, 8192, 32768, 131072)) if b * s <= 2**21]
    sizes += [(1, 8192, 8, 1), (1, 131072, 8, 1), (64, 8192, 8, 1), (16, 4096, 32, 32)]
    cases = [Case("contiguous", batch, 1, keys, hq, hkv, 128, cold=True) for batch, keys, hq, hkv in sizes]
    for case in _jittered(cases, rng) if rng else cases:
        yield from (case, _paged(case, "paged"))


def _speculative(rng: Random | None = None) -> Iterator[Case]:
    """Paged decoding of one token and of a draft of eight, with ordinary and with latent heads."""
    cases = [Case("gqa", batch, 1, keys, 32, 8, 128) for batch, keys in [(1, 32768), (8, 8192), (64, 8192)]]
    for heads, (batch, keys) in product((16, 128), [(8, 8192), (128, 4096)]):
        cases.append(Case("latent", batch, 1, keys, heads, 1, 576, latent=512))
    for case in _jittered(cases, rng) if rng else cases:
        yield _paged(case, case.name)
        yield replace(_paged(case, f"{case.name}-draft"), sq=8, causal=True)


def _paged(case: Case, name: str) -> Case:
    rng = Random(case.batch + case.sk)
    lengths = (case.sk, *(rng.randint(case.sk // 4, case.sk) for _ in range(case.batch - 1)))
    return replace(case, name=name, layout="paged", lengths=lengths)


def _cpu() -> Iterator[Case]:
    """Inference at sizes that suit a CPU."""
    cases = [
        Case("vision", 4, 197, 197, 12, 12, 64),
        Case("prefill", 1, 1024, 1024, 9, 3, 64, causal=True),
        Case("prefill", 1, 512, 512, 16, 4, 128, causal=True),
        Case("decode", 1, 1, 4096, 32, 8, 128),
        Case("tiny", 1, 16, 16, 4, 4, 32),
    ]
    for dtype, case in product(DTYPES, cases):
        yield replace(case, dtype=dtype)


SUITES = {
    "long": Suite(_long),
    "prefill": Suite(_prefill),
    "sweep": Suite(lambda: _sweep(Random(0)), _sweep),
    "vision": Suite(_vision),
    "variants": Suite(_variants),
    "swin": Suite(_swin, _swin),
    "window": Suite(_window, _window),
    "wide": Suite(_wide, _wide),
    "flex": Suite(_flex, _flex),
    "varlen": Suite(_varlen, _varlen),
    "latency": Suite(_latency),
    "decode": Suite(_decode, _decode),
    "speculative": Suite(_speculative, _speculative),
    "cpu": Suite(_cpu),
}
DEFAULT_SUITES = {"cuda": [name for name in SUITES if name != "cpu"], "cpu": ["cpu"]}
# The suites whose summary also has a line for each group of cases.
GROUPS: dict[str, Callable[[Case], str]] = {
    "prefill": lambda case: f"d{case.d}",
    "variants": lambda case: case.name,
    "decode": lambda case: f"{case.name}, {'under' if case.bytes < 130e6 else 'from'} 130 MB",
    "speculative": lambda case: case.name,
}
