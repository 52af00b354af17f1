"""Every kind of mask, cache and keyword, on tiny models with random weights."""

import pytest
import rapt_attn as ra
import torch
import transformers
from plain import assert_accurate, qkv
from rapt_attn import _spans, _transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

SIZES = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
DECODERS = {"llama": {"num_key_value_heads": 2}, "mistral": {"num_key_value_heads": 1, "sliding_window": 4}, "gpt2": {}}
PADDING = {
    "none": [[1] * 8, [1] * 8],
    "left": [[1] * 8, [0] * 3 + [1] * 5],
    "right": [[1] * 6 + [0] * 2, [1] * 3 + [0] * 5],
    "both": [[0] + [1] * 6 + [0], [1] * 8],
    "holes": [[1, 0, 0, 1, 1, 0, 1, 1], [1] * 8],
}
each_padding = pytest.mark.parametrize("padding", list(map(torch.tensor, PADDING.values())), ids=PADDING)
TOKENS = torch.arange(2, 18).view(2, 8)


@pytest.fixture(autouse=True)
def registered():
    ra.register_transformers()
    with torch.inference_mode():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `attention`."""
    seen = []
    monkeypatch.setattr(
        _transformers, "attention", lambda *qkv, **options: seen.append(options) or ra.attention(*qkv, **options)
    )
    return seen


def build(kind, implementation="rapt", auto=AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | DECODERS.get(kind, {}) | config)
    return auto.from_config(config, attn_implementation=implementation).eval()


def assert_like_sdpa(calls, run, kind, **config):
    torch.testing.assert_close(run(build(kind, **config)), run(build(kind, "sdpa", **config)), rtol=1e-4, atol=1e-4)
    assert calls


@each_padding
@pytest.mark.parametrize("kind", DECODERS)
def test_decoders(calls, kind, padding):
    assert_like_sdpa(calls, lambda model: model(TOKENS, attention_mask=padding).logits, kind)


@each_padding
def test_an_encoder(calls, padding):
    assert_like_sdpa(calls, lambda model: model(TOKENS, attention_mask=padding)[0], "bert", auto=AutoModel)


@each_padding
def test_an_encoder_and_decoder(calls, padding):
    def run(model):
        return model(TOKENS, attention_mask=padding, decoder_input_ids=TOKENS[:, :5])[0]

    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.2}
    assert_like_sdpa(calls, run, "bart", auto=AutoModel, **sizes)


@each_padding
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_generation(calls, kind, cache, padding):
    def run(model):
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(
            TOKENS, attention_mask=padding, cache_implementation=cache, max_new_tokens=4, **outputs
        ).logits

    assert_like_sdpa(calls, run, kind)


@each_padding
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_prompt_fed_in_parts(calls, padding):
    def run(model):
        cache = model(TOKENS[:, :5], attention_mask=padding[:, :5]).past_key_values
        return model(TOKENS[:, 5:], attention_mask=padding, past_key_values=cache).logits

    assert_like_sdpa(calls, run, "llama")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_users_own_mask(calls, dtype):
    mask = (torch.rand(2, 1, 8, 8) * 2).floor().to(dtype)
    assert_like_sdpa(calls, lambda model: model(TOKENS, attention_mask=mask).logits, "llama")


@pytest.mark.parametrize("by_boundaries", [False, True])
def test_packed_documents_do_not_see_each_other(by_boundaries):
    model, boundaries = build("llama"), torch.tensor([0, 8, 16])
    packing = {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries} if by_boundaries else {"use_cache": False}
    packed = model(TOKENS.view(1, 16), position_ids=torch.arange(16)[None] % 8, **packing).logits
    torch.testing.assert_close(packed.view(2, 8, -1), model(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("padding", "by_lengths"), [("left", True), ("right", True), ("holes", False)])
def test_plain_padding_is_passed_as_lengths(calls, padding, by_lengths):
    build("llama")(TOKENS, attention_mask=torch.tensor(PADDING[padding]))
    assert [("seqused_k" in options, "mask" in options) for options in calls] == [(by_lengths, not by_lengths)] * 2


GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
VARIANTS = {
    "gemma2": GROUPED | {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 2},
    "gpt_oss": GROUPED | {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": GROUPED | {"attention_chunk_size": 3, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "modernbert": {"auto": AutoModel, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 1},
}


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    ("kind", "option"),
    [("gemma2", "softcap"), ("gpt_oss", "sinks"), ("llama4_text", "chunk"), ("modernbert", "window")],
)
def test_caps_sinks_windows_and_chunks_are_passed_as_they_are(calls, kind, option, padding):
    def run(implementation):
        model, kept = build(kind, implementation, **VARIANTS[kind]), torch.tensor(PADDING[padding])
        out = model(TOKENS, attention_mask=kept)[0][kept.bool()]
        out.sin().mean().backward()
        return [out, *(parameter.grad for parameter in model.parameters())]

    with torch.inference_mode(False):
        torch.testing.assert_close(run("rapt"), run("eager"), rtol=1e-4, atol=1e-4)
    assert any(options.get(option) is not None for options in calls)
    assert any(options.get("window") or options.get("chunk") for options in calls)
    assert not any("mask" in options for options in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_sinks_and_a_window(cache):
    options = {"attention_mask": torch.tensor(PADDING["left"]), "cache_implementation": cache, "max_new_tokens": 4}
    models = (build("gpt_oss", name, **VARIANTS["gpt_oss"]) for name in ("rapt", "eager"))
    logits = [
        model.generate(TOKENS, output_logits=True, return_dict_in_generate=True, **options).logits for model in models
    ]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("queries", "size", "window"), [(53, 5, (4, 0)), (1, 5, (4, 0)), (53, (7, -1), (7, None))])
def test_a_window_without_a_mask(queries, size, window):
    inputs = qkv(queries=queries)
    out, _ = _transformers.attention_forward(None, *(x.transpose(1, 2) for x in inputs), None, sliding_window=size)
    assert torch.equal(out, ra.attention(*inputs, causal=True, window=window))


def test_lengths_are_forgotten_when_the_mask_changes():
    mask = _transformers.make_mask(batch_size=2, q_length=8, kv_length=8, attention_mask=TOKENS > 4)
    assert _spans.spans_of(mask, (2, 1, 8, 8))
    mask[0, 0, 7, 5] = False
    assert _spans.spans_of(mask, (2, 1, 8, 8)) is None


def test_a_position_bias_with_left_padding(device):
    q, k, v = qkv(queries=8, keys=8, device=device)
    padding, bias = TOKENS.to(device) > 4, torch.randn(1, 4, 8, 8, device=device)
    mask = _transformers.make_mask(batch_size=2, q_length=8, kv_length=8, attention_mask=padding, device=device)
    out, _ = _transformers.attention_forward(None, *(x.transpose(1, 2) for x in (q, k, v)), mask, position_bias=bias)
    assert_accurate(out, q, k, v, mask=mask, bias=bias)


def test_autocast_settles_mixed_dtypes():
    q, k, v = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        heads_first = (x.transpose(1, 2) for x in (q.float(), k.float(), v))
        out, _ = _transformers.attention_forward(None, *heads_first, None, is_causal=False)
    assert torch.equal(out, ra.attention(q, k, v))


@each_padding
@pytest.mark.parametrize("kind", DECODERS)
def test_gradients(calls, kind, padding):
    def run(model):
        model(TOKENS, attention_mask=padding).logits[padding.bool()].square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    with torch.inference_mode(False):
        assert_like_sdpa(calls, run, kind)


def test_attention_dropout_applies_only_in_training():
    model = build("llama", attention_dropout=0.5)
    assert torch.equal(model(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(model.train()(TOKENS).logits, model(TOKENS).logits)


def test_a_compiled_model(calls):
    padding = torch.tensor(PADDING["left"])
    compiled = torch.compile(build("llama"), backend="eager")
    expected = build("llama", "sdpa")(TOKENS, attention_mask=padding).logits
    torch.testing.assert_close(compiled(TOKENS, attention_mask=padding).logits, expected, rtol=1e-4, atol=1e-4)
    assert calls


@pytest.mark.parametrize("keyword", ["sinks", "indices", "output_attentions"])
def test_keywords_that_would_change_the_result_are_refused(keyword):
    attend = transformers.AttentionInterface()["rapt"]
    with pytest.raises(NotImplementedError, match=keyword):
        attend(None, *(x.transpose(1, 2) for x in qkv()), None, **{keyword: 1})


def test_a_model_with_its_own_attention_code_is_refused():
    with pytest.raises(NotImplementedError, match='bloom cannot run on "rapt"'):
        build("bloom")(TOKENS)
