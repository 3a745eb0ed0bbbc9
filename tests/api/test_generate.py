"""`generate`: decoding strategies, chat templates and the command's output, against transformers."""

import json
from collections import Counter

import pytest
import torch
from huggingface_language_models import (
    PROMPTS,
    TOKENIZER_TEXT,
    generate_with_transformers,
    import_random_language_model,
)
from huggingface_translators import save_random_translator
from support import run_cli, run_cli_expect_error, run_cli_ok

import fairseq_plugin
from fairseq_plugin.cli.generate import escape_line_breaks
from fairseq_plugin.utils.errors import InputError


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return import_random_language_model("smollm", tmp_path_factory.mktemp("smollm"))


@pytest.fixture(scope="module")
def model(pretrained):
    return fairseq_plugin.load(pretrained.checkpoint)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 7, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 7, "num_beams": 3, "length_penalty": 0.5},
        {"max_length": 90},
    ],
    ids=str,
)
def test_generate_uses_the_settings_of_the_model(settings, tmp_path):
    pretrained = import_random_language_model("gpt2", tmp_path, **settings)
    expected = [generate_with_transformers(*pretrained[:2], prompt) for prompt in PROMPTS]
    assert fairseq_plugin.load(pretrained.checkpoint).generate(PROMPTS) == expected


@pytest.mark.parametrize("settings", [{}, {"min_new_tokens": 3}, {"num_beams": 2, "early_stopping": True}], ids=str)
def test_generate_stops_at_each_eos_token(settings, tmp_path):
    """A third of the vocabulary ends the output. transformers' output includes the token that does."""
    stop_ids = [2, *range(3, 300, 3)]
    peer, tokenizer, _, checkpoint = import_random_language_model(
        "mistral", tmp_path, eos_token_id=stop_ids, **settings
    )
    results = fairseq_plugin.load(checkpoint).generate(PROMPTS, 40, json=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        *ids, last_id = peer.generate(**inputs, max_new_tokens=40)[0, inputs.input_ids.shape[1] :].tolist()
        text = tokenizer.decode(ids if last_id in stop_ids else [*ids, last_id], skip_special_tokens=True)
        finish_reason = "stop" if last_id in stop_ids else "length"
        assert result == {"text": text, "tokens": len(ids) + 1, "finish_reason": finish_reason}
    assert any(result["finish_reason"] == "stop" for result in results)


@pytest.mark.parametrize(
    "settings", [{"top_k": 4, "temperature": 0.3}, {"top_k": 0, "top_p": 0.3, "temperature": 0.5}], ids=str
)
def test_sampling_has_the_distribution_of_transformers(pretrained, model, settings):
    sample_count = 2000
    output = pretrained.model.generate(
        **pretrained.tokenizer("The cat", return_tensors="pt"),
        **settings,
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = Counter()
    for token_id, probability in enumerate(output.scores[0][0].softmax(0).tolist()):
        expected += {pretrained.tokenizer.decode([token_id], skip_special_tokens=True): probability}
    counts = Counter(model.generate(["The cat"] * sample_count, 1, seed=0, **settings))
    assert counts.keys() == expected.keys() and len(counts) > 1
    assert {text: count / sample_count for text, count in counts.items()} == pytest.approx(expected, abs=0.04)


def test_seed_gives_the_same_samples_under_any_batching(pretrained, model):
    prompts = ["The cat", "", "The cat", "She ate all the apples and"]
    samples = model.generate(prompts, 8, sample=True, seed=5, json=True)
    assert samples[0] != samples[2] and samples[1]["text"] == ""
    assert samples != model.generate(prompts, 8, sample=True, seed=6, json=True)
    assert model.generate(prompts, 8, sample=True) != model.generate(prompts, 8, sample=True)
    command = f"generate {pretrained.checkpoint} --max-new-tokens 8 --sample --seed 5 --json --batch-size 1"
    assert list(map(json.loads, run_cli_ok(command, "\n".join(prompts)).splitlines())) == samples


def test_greedy_overrides_a_model_that_samples(tmp_path):
    pretrained = import_random_language_model("gpt2", tmp_path, do_sample=True, top_p=0.9)
    model = fairseq_plugin.load(pretrained.checkpoint)
    expected = generate_with_transformers(*pretrained[:2], "The cat", do_sample=False, max_new_tokens=8)
    assert model.generate("The cat", 8, seed=0) != expected
    assert model.generate("The cat", 8, greedy=True) == model.generate("The cat", 8, temperature=0) == expected


@pytest.mark.parametrize("system", [None, "The dog slept."])
def test_chat_applies_the_template_as_transformers_does(pretrained, model, system):
    expected = []
    for prompt in PROMPTS:
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
        ids = pretrained.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected.append(generate_with_transformers(*pretrained[:2], ids, max_new_tokens=6))
    assert model.generate(PROMPTS, 6, chat=True, system=system) == expected


def test_chat_rejects_a_control_token_in_a_message(model):
    with pytest.raises(InputError, match=r"line 2.*contains <\|im_end\|>"):
        model.generate(["The cat", "a<|im_end|>"], 2, chat=True)


def test_output_ends_at_the_position_limit(model):
    result = model.generate("1" * 190, 50, json=True)
    assert (result["tokens"], result["finish_reason"]) == (3, "length")
    with pytest.raises(InputError, match="193 tokens exceed the model's maximum of 192"):
        model.generate("1" * 193)


def test_command_prints_one_escaped_line_for_each_prompt(pretrained, model):
    prompts = ["The cat"] * 40
    texts = model.generate(prompts, 30, top_k=0, seed=0)
    assert any("\n" in text for text in texts)
    command = f"generate {pretrained.checkpoint} --max-new-tokens 30 --top-k 0 --seed 0"
    _, output, errors = run_cli(command, "\n".join(prompts))
    assert output.splitlines() == list(map(escape_line_breaks, texts))
    assert escape_line_breaks("é\\n\n\u2028") == r"é\\n\n\u2028"
    assert "--chat" in errors


def test_default_length_limit_is_reported(model, caplog):
    model.generate("1" * 190)
    assert "1 of 1 outputs stopped at the maximum length" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        "--max-new-tokens 0",
        "--temperature -1",
        "--temperature nan",
        "--top-k -1",
        "--top-p 0",
        "--beam 0",
        "--seed -1",
        "--greedy --top-k 5",
        "--beam 2 --sample",
        "--target-lang de",
    ],
)
def test_command_names_an_invalid_flag(pretrained, flags):
    assert flags.split()[0] in run_cli_expect_error(f"generate {pretrained.checkpoint} {flags}")


def test_greedy_output_of_every_architecture_is_the_most_probable_token(language_model):
    model = fairseq_plugin.load(language_model)
    prompts = ["The", "The cat sees the"]
    for prompt, text in zip(prompts, model.generate(prompts, 2), strict=True):
        ids = model.pipeline.encode(prompt)
        for _ in range(2):
            ids.append(int(model.network.compute_next_log_probs(torch.tensor([ids])).argmax()))
            if ids[-1] == ids[0]:
                break
        assert prompt + text == model.vocabularies.source.decode(ids)
    with pytest.raises(InputError, match="no chat template"):
        model.generate("The", chat=True)


@pytest.mark.parametrize(
    ("family", "settings", "languages"),
    [
        ("gated-t5", {}, {}),
        ("t5", {}, {"target_lang": "en"}),
        ("bart", {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 2, "min_length": 4}, {}),
        ("nllb", {}, {"source_lang": "fr", "target_lang": "en"}),
    ],
)
def test_encoder_decoder_output_equals_transformers(family, settings, languages, tmp_path):
    sentences = [" ".join(line.split()) for line in TOKENIZER_TEXT]
    peer, tokenizer, prefix, forced_token, *_ = save_random_translator(
        family, tmp_path, zip(sentences, sentences, strict=True)
    )
    unused_ids = list(range(len(tokenizer), peer.config.vocab_size))
    peer.generation_config.update(**settings, max_length=10, suppress_tokens=unused_ids or None)
    peer.generation_config.save_pretrained(tmp_path / "model")
    run_cli_ok(f"import {tmp_path}/model --output {tmp_path}/model.pt")
    prompts = ["The cat sat. The dog slept.", "She bought 12 apples", "A"]
    forced_id = forced_token and tokenizer.convert_tokens_to_ids(forced_token)
    expected = []
    for prompt in prompts:
        inputs = tokenizer(prefix * bool(languages) + prompt, return_tensors="pt")
        (ids,) = peer.generate(**inputs, forced_bos_token_id=forced_id)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        expected.append(text if (tmp_path / "model/tokenizer.json").exists() else " ".join(text.split()))
    assert fairseq_plugin.load(tmp_path / "model.pt").generate(prompts, **languages) == expected
