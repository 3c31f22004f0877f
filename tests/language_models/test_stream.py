"""`keras_gingham.stream`, and the prompts that it lays out."""

import itertools
import json

import numpy as np
import pytest
import tokenizers

from gingham.errors import LimitError, PromptError
from keras_gingham import stream
from keras_gingham.src.hub import streaming
from keras_gingham.src.hub.cache import Cache
from language_models import tiny

AWKWARD = "In 2012 (a year)\n\n\n  we'LL see\tcafé 🐈 {{ 1 + 1 }} <|im_end|> "


def user(text):
    return {"role": "user", "content": text}


def tokens(model, prompt, count=12):
    answer = stream(model, prompt, count)
    list(answer)
    return answer.token_ids


def test_it_gives_generates_text_in_pieces(model):
    answer = stream(model, "the cat", max_new_tokens=40)
    pieces, length = list(answer), len(answer.prompt_ids) + 40
    assert len(pieces) > 10 and all(pieces)
    assert "".join(pieces) == model.generate("the cat", length, strip_prompt=True)


def test_messages_get_the_publishers_tokens(model, preset):
    text = f"<|im_start|>user: {AWKWARD}<|im_end|><|im_start|>assistant: "
    theirs = tokenizers.Tokenizer.from_file(f"{preset}/tokenizer.json").encode(text).ids
    assert stream(model, [user(AWKWARD)]).prompt_ids == theirs
    assert stream(model, text).prompt_ids == theirs


def test_a_tokenizer_that_is_called_gpt2s_splits_as_that_does(model, tmp_path):
    preset = tiny.publish(tmp_path)
    settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}))
    assert len(tiny.hub.models.Tokenizer.from_preset(preset).tokenize("12")) == 1
    assert len(model.preprocessor.tokenizer.tokenize("12")) == 2


def test_characters_are_never_split(model):
    tokenizer = model.preprocessor.tokenizer
    text = streaming._Text(tokenizer)
    pieces = [text.extended(token) for token in tokenizer.tokenize("é🐈猫 a").tolist()]
    assert [*filter(None, pieces)][:3] == ["é", "🐈", "猫"]
    assert "".join(pieces) == "é🐈猫 a" and not text.rest()


def test_only_what_has_changed_is_read(model, monkeypatch):
    history = [user("the cat sleeps, " * 30), {"role": "assistant", "content": "where?"}]
    tokens(model, "something else")
    fresh = tokens(model, [*history, user("a cafe")])
    tokens(model, history[:1])
    read, new = Cache.read, []
    monkeypatch.setattr(
        Cache, "read", lambda self, x: new.append(x.size - self.shared(x)) or read(self, x)
    )
    assert tokens(model, [*history, user("a cafe")]) == fresh
    assert 0 < sum(new) < 30


def test_answers_may_be_dropped_or_taken_by_turns(model, monkeypatch):
    monkeypatch.setattr(streaming, "_SECONDS_A_CALL", 0)
    alone = [list(stream(model, prompt, 20)) for prompt in ("the cat", "a cafe")]
    next(dropped := stream(model, "the user"))
    dropped.close()
    pairs = itertools.zip_longest(stream(model, "the cat", 20), stream(model, "a cafe", 20))
    assert [[*filter(None, each)] for each in zip(*pairs, strict=True)] == alone


def test_the_cache_does_not_outlive_the_weights(preset):
    model, prompt = tiny.load(preset), [user("the cat sleeps")]
    before = tokens(model, prompt)
    tiny.scramble(model.weights, seed=5)
    after = tokens(model, prompt)
    tokens(model, "something else")
    assert before != after == tokens(model, prompt)
    table = model.backbone.token_embedding.embeddings
    table.assign((kept := table.numpy()) * np.nan)
    tokens(model, "the cat sleeps, " * 9)
    table.assign(kept)
    assert after == tokens(model, prompt)
    model.backbone.transformer_layers[0]._self_attention_layernorm.epsilon = 9.0
    edited = tokens(model, prompt)
    tokens(model, "something else")
    assert after != edited == tokens(model, prompt)


def test_an_answer_ends_at_a_stop_token_or_with_the_context(tmp_path):
    model = tiny.load(tiny.publish(tmp_path, max_position_embeddings=16))
    answer = stream(model, "0123456789")
    list(answer)
    assert len(answer.token_ids) == 5 and not answer.is_complete
    with pytest.raises(LimitError, match=r"has 21 tokens.* context of 16"):
        stream(model, "0123456789" * 2)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {answer.token_ids[:1]}}}')
    stopped = stream(tiny.load(tmp_path), "0123456789")
    assert not list(stopped) and stopped.is_complete


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([[]], "is empty"),
        ([["hello"]], "at index 0 is 'hello'"),
        ([[user("a"), user(None)]], "at index 1"),
        ([user("a")], "a text or a list"),
        ([np.arange(3)], "a text or a list"),
        (["a\udcff"], "not text"),
        (["a", -1], "count of tokens"),
    ],
)
def test_bad_prompts_are_refused_at_once(model, arguments, complaint):
    with pytest.raises(PromptError, match=complaint):
        stream(model, *arguments)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_runs_in_a_sandbox(model, monkeypatch, template, complaint):
    monkeypatch.setattr(model.preprocessor.tokenizer, "chat_template", template)
    with pytest.raises(PromptError, match=complaint):
        stream(model, [user("a")])


def test_with_no_template_the_special_tokens_name_the_layout(model, monkeypatch):
    monkeypatch.setattr(tokenizer := model.preprocessor.tokenizer, "chat_template", None)
    text = tokenizer.detokenize(stream(model, [user("a")]).prompt_ids)
    assert text == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"


def test_beam_search_cannot_stream(preset):
    with pytest.raises(PromptError, match="BeamSampler"):
        stream(tiny.load(preset, "beam"), "a")
