import csv
import re
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from rapt_attn.bench import contenders
from rapt_attn.bench.__main__ import main
from rapt_attn.bench.activations import recorded_case
from rapt_attn.bench.case import PASSES, Case
from rapt_attn.bench.clocks import CpuClock
from rapt_attn.bench.functions import FUNCTIONS
from rapt_attn.bench.inputs import Inputs
from rapt_attn.bench.measure import Bench, Result, turns
from rapt_attn.bench.reference import Reference
from rapt_attn.bench.report import Outcome, summary_lines
from rapt_attn.bench.suites import SUITES
from safetensors.torch import save_file

SMALL = Case("small", 3, 70, 70, 4, 2, 16, "fp32", causal=True, training=True)
PACKED = replace(SMALL, layout="packed", lengths=(70, 1, 33))
TINY = ["--device", "cpu", "--match", "tiny.*fp32"]


def measure(case, clock=None, **adapters):
    results = Bench(adapters, clock or CpuClock(), budget_s=1e-6).measure(case)
    return {result.contender: result for result in results}


def spoiled(spoil):
    """Rapt, with its result altered in place."""

    def adapter(inputs):
        call = contenders.rapt(inputs)

        def read(result):
            output = call.read(result)
            spoil(output)
            return output

        return replace(call, read=read)

    return adapter


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_suites_have_their_listed_cases():
    sizes = {name: len(suite.cases()) for name, suite in SUITES.items()}
    assert sizes == {
        "long": 10,
        "prefill": 36,
        "sweep": 40,
        "vision": 57,
        "variants": 144,
        "swin": 8,
        "window": 4,
        "wide": 4,
        "flex": 12,
        "varlen": 6,
        "latency": 12,
        "decode": 34,
        "speculative": 14,
        "cpu": 15,
    }


@pytest.mark.parametrize("name", SUITES)
def test_a_seed_draws_fresh_shapes_repeatably(name):
    suite = SUITES[name]
    assert suite.cases(0) == suite.cases(0)
    assert len({tuple(suite.cases(seed)) for seed in (None, 0, 1)}) == 3
    assert len(suite.cases(0)) == len(suite.cases())
    assert all(case.sq == case.sk for case in suite.cases(0) if case.causal and case.layout != "paged")


@pytest.mark.parametrize("name", ["long", "prefill", "vision", "latency", "cpu"])
def test_fresh_shapes_stay_in_the_listed_range(name):
    for sizes in (["batch"], ["sq", "sk"]):
        listed, fresh = ([getattr(c, size) for c in SUITES[name].cases(seed) for size in sizes] for seed in (None, 7))
        assert min(listed) <= min(fresh) <= max(fresh) <= max(listed)


@pytest.mark.parametrize(
    ("case", "floor_us"),
    [
        (Case("products", 4, 4096, 4096, 16, 16, 128), 635.56),
        (Case("causal", 4, 4096, 4096, 16, 16, 128, causal=True), 317.78),
        (Case("backward", 4, 4096, 4096, 16, 16, 128, timed="backward"), 1588.89),
        (Case("exponentials", 16, 1024, 1024, 16, 16, 16), 72.55),
        (Case("memory", 64, 1, 8192, 32, 8, 128), 671.42),
        (Case("launch", 1, 51, 51, 32, 32, 48), 2.0),
    ],
)
def test_floor_is_the_tightest_limit(case, floor_us):
    assert case.floor_us == pytest.approx(floor_us, abs=0.01)


@pytest.mark.parametrize("count", range(1, 7))
def test_everyone_follows_everyone_about_equally_often(count):
    order = list(turns(count, 4 * count))
    assert all(sorted(order[i : i + count]) == list(range(count)) for i in range(0, len(order), count))
    pairs = Counter(pairwise(order))
    assert all(2 <= pairs[a, b] <= 6 for a in range(count) for b in range(count) if a != b)


@pytest.mark.parametrize("timed", PASSES)
@pytest.mark.parametrize("case", [SMALL, PACKED, replace(SMALL, layout="bhsd"), replace(SMALL, layout="bs3hd", hkv=4)])
def test_right_results_are_timed_in_every_layout(case, timed):
    results = measure(replace(case, timed=timed), rapt=contenders.rapt, peer=contenders.PEERS["sdpa-cpu"].load())
    assert list(results) == (["rapt"] if case is PACKED else ["rapt", "peer"])
    assert all(result.times and not result.note for result in results.values())


@pytest.mark.parametrize("case", [SMALL, PACKED])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda result: result.out[..., -1, -1, :].zero_(),
        lambda result: result.out[..., 0, 0, 0].fill_(torch.nan),
        lambda result: result.lse.mul_(1.01),
    ],
)
def test_a_wrong_contender_is_reported_and_not_ranked(case, spoil):
    results = measure(case, rapt=contenders.rapt, wrong=spoiled(spoil))
    assert results["wrong"].note.startswith("wrong")
    assert Outcome("suite", case, list(results.values()), None).fastest_peer() is None


@pytest.mark.parametrize("case", [SMALL, PACKED])
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_gradient_is_reported(case, which, factor):
    wrong = spoiled(lambda gradients: gradients[which][..., -1, :].mul_(factor))
    assert measure(replace(case, timed="backward"), wrong=wrong)["wrong"].note.startswith("wrong")


@pytest.mark.parametrize("timed", PASSES)
@pytest.mark.parametrize("variant", [{"dropout": 0.3}, {"bias": "constant"}, {"bias": "learnt"}], ids=str)
def test_right_results_are_timed_in_every_variant(variant, timed):
    case = replace(SMALL, timed=timed, causal="dropout" in variant, **variant)
    results = measure(case, rapt=contenders.rapt, peer=contenders.PEERS["sdpa-cpu"].load())
    assert [bool(result.times) for result in results.values()] == [True, True]


SWIN = Case("swin", 8, 49, 49, 3, 3, 8, "fp32", layout="bs3hd", bias="shared", shifted=2, training=True)
WINDOW = replace(SMALL, causal=False, window=(5, 3))
FLEX = [Case(name, 2, 150, 150, 2, 2, 8, "fp32", function=name, training=True) for name in FUNCTIONS]


@pytest.mark.parametrize("timed", PASSES)
@pytest.mark.parametrize("case", [SWIN, replace(SWIN, shifted=0), WINDOW], ids=["shifted", "unshifted", "window"])
def test_windows_are_checked_and_timed(case, timed):
    results = measure(replace(case, timed=timed), rapt=contenders.rapt, peer=contenders.PEERS["sdpa-cpu"].load())
    assert [bool(result.times) for result in results.values()] == [True] * (1 if case is WINDOW else 2)


@pytest.mark.parametrize("case", FLEX, ids=lambda case: case.name)
def test_functions_are_checked_and_timed(case):
    assert measure(replace(case, timed="backward"), rapt=contenders.rapt)["rapt"].times


def test_a_wrong_shared_bias_gradient_is_reported():
    wrong = spoiled(lambda gradients: gradients.dbias.mul_(1.01))
    assert measure(replace(SWIN, timed="backward"), wrong=wrong)["wrong"].note.startswith("wrong")


def test_shifted_windows_are_masked_only_where_they_wrap():
    kept = Inputs(SWIN, "cpu").mask.sum((1, 2, 3)).tolist()
    assert kept == [49**2, 28**2 + 21**2, 28**2 + 21**2, 16**2 + 2 * 12**2 + 9**2] * 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", [SWIN, WINDOW, *FLEX], ids=lambda case: case.name)
def test_flex_attention_agrees_with_the_reference(case, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, **options) if "backend" in options else f)
    inputs = Inputs(replace(case, training=False), "cpu")
    call = contenders.PEERS["flex"].load()(inputs)
    assert Reference(inputs).error(call.read(call.run())) < 1e-5


PAGED = replace(SMALL, sq=3, layout="paged", lengths=(70, 5, 33), training=False)


@pytest.mark.parametrize(
    "case", [PAGED, replace(PAGED, latent=8), Case("masked", 2, 9, 70, 4, 1, 16, "fp32", bias="mask")]
)
def test_inference_cases_are_checked_and_can_be_planned(case):
    wrong = spoiled(lambda result: result.out[-1, -1].mul_(1.01))
    results = measure(case, rapt=contenders.rapt, wrong=wrong, peer=contenders.PEERS["sdpa-cpu"].load())
    assert results.pop("wrong").note.startswith("wrong")
    assert all(result.times for result in results.values())
    call = contenders.rapt(Inputs(case, "cpu"))
    assert torch.equal(call.planned()(), call.run())


@pytest.mark.parametrize("which", ["out", "dq", "dk", "dv", "dbias"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_wrong_variant_is_reported(which, dropout):
    case = replace(SMALL, timed="forward" if which == "out" else "backward", dropout=dropout, bias="learnt")
    wrong = spoiled(lambda result: getattr(result, which).mul_(1.01))
    results = measure(case, rapt=contenders.rapt, wrong=wrong)
    assert results["rapt"].times and results["wrong"].note.startswith("wrong")


def test_dropping_nothing_is_reported_even_at_the_right_scale(monkeypatch):
    attention = contenders.attention
    monkeypatch.setattr(contenders, "attention", lambda *qkv, **_: attention(*qkv, causal=True) / 0.7)
    assert measure(replace(SMALL, dropout=0.3, training=False), rapt=contenders.rapt)["rapt"].note.startswith("wrong")


def test_a_peer_may_differentiate_repeated_key_heads():
    results = measure(replace(SMALL, timed="backward"), peer=lambda x: contenders._sdpa(x, shares_heads=False))
    assert results["peer"].times


def test_a_peer_that_refuses_gets_a_note():
    def refuse(_):
        raise RuntimeError("no kernel\nfor this")

    results = measure(SMALL, rapt=contenders.rapt, peer=refuse)
    assert results["peer"].note == "failed: RuntimeError: no kernel"
    assert results["rapt"].times


def test_a_peer_far_behind_the_others_stops_early():
    class ScriptedClock(CpuClock):
        def time(self, sample):
            return sample.run

    def taking(us):
        def adapter(inputs):
            call = contenders.rapt(inputs)
            output = call.read(call.run())
            return replace(call, run=lambda: us, read=lambda _: output)

        return adapter

    results = measure(SMALL, ScriptedClock(), rapt=taking(90), best=taking(10), close=taking(11), far=taking(20))
    assert {name: len(r.times) for name, r in results.items()} == {"rapt": 6, "best": 6, "close": 6, "far": 2}


def test_summary_gives_geometric_mean_worst_and_floor():
    def outcome(d, peer_us, floor_us):
        results = [Result("rapt", [10.0]), Result("slow", [99.0]), Result("fast", [peer_us])]
        return Outcome("prefill", replace(SMALL, d=d), results, floor_us)

    assert list(summary_lines([outcome(64, 5.0, 4.0), outcome(128, 80.0, 9.5)])) == [
        "prefill: ratio 2.000 over 2 cases, worst 0.500; 1 within 1.1x of the floor",
        "  d64: ratio 0.500 over 1 cases, worst 0.500; 0 within 1.1x of the floor",
        "  d128: ratio 8.000 over 1 cases, worst 8.000; 1 within 1.1x of the floor",
    ]


def test_a_run_writes_table_and_csv(tmp_path, capsys):
    assert main([*TINY, "--sustained", "0.01", "--csv", str(tmp_path / "out.csv")]) == 0
    rapt, peer = read_rows(tmp_path / "out.csv")
    assert (rapt["contender"], peer["contender"]) == ("rapt", "sdpa-cpu")
    assert float(rapt["ratio"]) == pytest.approx(float(peer["us"]) / float(rapt["us"]), rel=1e-3)
    assert rapt["plan"] and rapt["sustained_us"]
    printed = capsys.readouterr()
    assert "tiny b1 s16 h4 d32 fp32" in printed.out
    assert not printed.err


def test_a_run_times_the_pass_that_is_asked_for(tmp_path):
    assert main([*TINY, "--pass", "backward", "--csv", str(tmp_path / "out.csv")]) == 0
    assert [(row["pass"], bool(row["us"])) for row in read_rows(tmp_path / "out.csv")] == [("backward", True)] * 2


def test_determinism_is_timed_beside_the_default_and_is_no_peer(tmp_path, capsys):
    assert main([*TINY, "--pass", "backward", "--deterministic", "--peers", "--csv", str(tmp_path / "out.csv")]) == 0
    rapt, deterministic = read_rows(tmp_path / "out.csv")
    assert (deterministic["contender"], rapt["ratio"]) == ("rapt-deterministic", "")
    assert "cpu: deterministic" in capsys.readouterr().out


def test_first_calls_are_made_in_other_processes(capsys):
    assert main([*TINY, "--prewarm", "1"]) == 0
    assert "2 first calls in" in capsys.readouterr().out
    assert main([*TINY, "--first-calls", "2"]) == 0
    assert re.search(r"fp32: rapt \d+ ms, sdpa-cpu \d+ ms, ratio .*\nfirst calls: ratio", capsys.readouterr().out)


def test_a_case_that_rapt_refuses_is_counted_and_is_no_fault(monkeypatch, capsys):
    def refuse(*_, **__):
        raise NotImplementedError("no kernel")

    monkeypatch.setattr(contenders, "attention", refuse)
    assert main(TINY) == 0
    assert "Rapt refused 1 of 1" in capsys.readouterr().out


def test_a_wrong_rapt_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "attention", lambda q, k, v, **_: q)
    assert main(TINY) == 1
    assert "Rapt FAILED on 1 of 1" in capsys.readouterr().out


def test_a_missing_peer_is_named_once(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    monkeypatch.setitem(contenders.PEERS, "fa4", replace(contenders.PEERS["fa4"], device="cpu"))
    assert main(["--device", "cpu", "--match", "tiny"]) == 0
    assert capsys.readouterr().out.count("fa4") == 1


def test_activations_run_and_their_name_stays_text(tmp_path):
    path = tmp_path / "=1+1.safetensors"
    heads = {"q": 4, "k": 2, "v": 2}
    save_file({name: torch.randn(1, 32, h, 16) for name, h in heads.items()}, path, {"causal": "True"})
    assert main(["--device", "cpu", "--activations", str(path), "--csv", str(tmp_path / "out.csv")]) == 0
    rows = read_rows(tmp_path / "out.csv")
    assert {(row["case"], row["shape"]) for row in rows} == {("'=1+1.safetensors", "b1 s32 h4/2 d16 causal")}
    assert recorded_case(path, "cuda").batch == 4096


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--match", "("], "not a regular expression"),
        (["--match", "absent"], "selects no case"),
        (["--prewarm", "0"], "at least 1 process"),
        (["--budget", "nan"], "positive number"),
        (["--activations", "absent.safetensors"], "absent.safetensors"),
        (["--activations", "flat.safetensors"], "expected q [B, S, H, D]"),
        (["--csv", "absent/out.csv"], "absent/out.csv"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file({name: torch.zeros(4, 8) for name in "qkv"}, "flat.safetensors")
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
