"""Translation through every interface, on seeded random lines with markup and placeholders."""

import random
import re
from xml.etree import ElementTree

import pytest
import torch
from support import parse_output_lines, read_pairs, run_cli_ok, run_fairseq, run_training

import fairseq_plugin
from fairseq_plugin.models.bert import NotesBertModel
from fairseq_plugin.models.language_models import NotesLstmLM
from fairseq_plugin.models.transformer import NotesTransformerModel

pytestmark = pytest.mark.filterwarnings("ignore:the translation of")

SPAN_TEMPLATES = "%({})s", "{{{}}}", "${}", "https://example.org/{}?a=1", "{}@example.org", "{}.txt", "Ж{}"
SYMBOLS = "😀🐶★→©§"


def build_random_line(sentences, rng):
    """Returns a line, and the protected spans and symbols that its translation must preserve."""
    words = " ".join(rng.sample(sentences, rng.randint(1, 3))).split()
    protected_texts = []
    if rng.random() < 0.2:
        words = [rng.choice([str.upper, str.lower, str.title])(word) for word in words]
    for name in rng.sample(["alpha", "beta", "gamma", "delta"], rng.randint(0, 3)):
        protected_texts.append(rng.choice([*SPAN_TEMPLATES, str(rng.randrange(1000, 9999))]).format(name))
        words.insert(rng.randrange(len(words)), protected_texts[-1])
    for symbol in rng.sample(SYMBOLS, rng.randint(0, 2)):
        protected_texts.append(symbol)
        words[rng.randrange(len(words))] += rng.choice(["", " "]) + symbol
    range_start, range_end = 0, len(words)
    for tag in rng.sample("biu", rng.randint(0, 3)):  # each pair is nested in the previous pair, or follows it
        if range_start < range_end:
            start = rng.randrange(range_start, range_end)
            end = rng.randrange(start, range_end)
            words[start] = re.sub(r"^((?:<\w>)*)", rf"\1<{tag}>", words[start])
            words[end] = re.sub(r"((?:</\w>)*)$", rf"</{tag}>\1", words[end], count=1)
            range_start, range_end = rng.choice([(start, end + 1), (end + 1, range_end)])
    return rng.choice(["", "  ", "\t", "- ", "7\t"]) + " ".join(words) + rng.choice(["", " "]), protected_texts


def get_tag_parents(line):
    return {(child.tag, parent.tag) for parent in ElementTree.fromstring(f"<r>{line}</r>").iter() for child in parent}


@pytest.mark.parametrize("seed", range(3))
def test_interfaces_agree_and_preserve_protected_spans(translator, corpus, seed):
    rng = random.Random(seed)
    sentences = [french for french, _ in read_pairs(corpus / "valid.tsv")]
    lines, spans = zip(*(build_random_line(sentences, rng) for _ in range(60)), strict=True)
    model = fairseq_plugin.load(translator)
    text = "\n".join(lines)
    translations = model.translate(lines)
    for line, protected_texts, translation in zip(lines, spans, translations, strict=True):
        assert [translation.count(span) for span in protected_texts] == [
            line.count(span) for span in protected_texts
        ], (line, translation)
        assert get_tag_parents(translation) == get_tag_parents(line), (line, translation)
        assert re.match(r"[-7\s]*", translation)[0][:1] == re.match(r"[-7\s]*", line)[0][:1] or line[0].isdigit()

    output = run_fairseq("interactive", f". --task notes_translation --path {translator}", text)
    assert re.findall(r"(?m)^D-\d+\t[^\t]+\t(.*)$", output) == translations
    assert run_cli_ok(f"translate {translator}", text).split("\n")[:-1] == translations
    assert NotesTransformerModel.from_pretrained(translator.parent, translator.name).translate(lines) == translations
    assert model.translate(text) == "\n".join(translations)
    assert model.translate(lines[:12], batch_size=1) == translations[:12]
    assert [attention.translation for attention in model.attention(lines[:5])] == translations[:5]


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_lines_preserve_symbols_and_line_count(translator, lstm_translator, seed):
    characters = "<>/{}%$&;*_[]()«»\"'.,!?-\\#@:\t\ue000\u200d\u0301\u00a0\r7é中😀…"
    parts = [*characters, " ", " ", "<b>", "</b>", "Il", "CHAT", "%s"]
    rng = random.Random(seed)
    lines = ["".join(rng.choices(parts, k=rng.randrange(25))) for _ in range(150)]
    model = fairseq_plugin.load(lstm_translator if seed % 2 else translator)
    for line, translation in zip(lines, model.translate(lines, 1), strict=True):
        for substring in ("\t", "😀", "中", "<b>", "</b>", "\n"):
            assert translation.count(substring) == line.count(substring) or not line.strip(), (line, translation)


def test_nbest_preserves_spans_with_plugin_and_upstream_generators(translator):
    for nbest, flags in (3, "--nbest 3"), (4, "--nbest 4 --beam 4 --diverse-beam-groups 2"):
        output = run_fairseq(
            "interactive", f". --task notes_translation --path {translator} {flags}", "<b>Il</b> aime %s."
        )
        assert [(line.count("%s"), line.count("<b>")) for line in parse_output_lines(output, "D")] == [(1, 1)] * nbest


def test_interactive_and_from_pretrained_accept_as_is_and_glossary(translator):
    hub_interface = NotesTransformerModel.from_pretrained(translator.parent, translator.name)
    model = fairseq_plugin.load(translator)
    line = "IL aime le chat. Elle est contente."
    output = run_fairseq("interactive", f". --task notes_translation --path {translator} --as-is", line)
    assert (
        parse_output_lines(output, "D")
        == [hub_interface.translate(line, as_is=True)]
        == [model.translate(line, as_is=True)]
    )
    assert hub_interface.translate(line, glossary={"chat": "lynx"}) == model.translate(line, glossary={"chat": "lynx"})


def test_from_pretrained_supports_masked_lm_classifier_and_language_model(masked_lm, classifier, get_language_model):
    def load_hub(model_class, path):
        return model_class.from_pretrained(path.parent, path.name)

    line = "I  <mask> a student."
    assert load_hub(NotesBertModel, masked_lm).sample(line) == fairseq_plugin.load(masked_lm).fill_mask(line)
    assert load_hub(NotesBertModel, classifier).sample(["I am not a baker.", ""]) == ["negated", ""]
    assert load_hub(NotesLstmLM, get_language_model("notes_lstm_lm")).sample("She likes").startswith("She likes ")


def test_word_level_model_copies_unknown_words(corpus, tmp_path):
    for split in ("train", "valid"):
        (tmp_path / split).write_text((corpus / f"{split}.tsv").read_text().replace(".", " ."))
    run_cli_ok(
        f"prepare translation -s fr -t en --train {tmp_path}/train --valid {tmp_path}/valid "
        f"--tokenizer words --dest {tmp_path}/d"
    )
    model_flags = "--encoder-embed-dim 48 --encoder-hidden-size 64 --max-epoch 4 --max-tokens 400 --lr 0.01"
    run_training(tmp_path / "d", tmp_path, f"--task notes_translation --arch notes_lstm {model_flags}")
    translation = fairseq_plugin.load(tmp_path / "checkpoint_last.pt").translate("Il aime le <b>chat</b> à Brest .")
    assert "<b>cat</b>" in translation and translation.count("Brest") == 1 and "<unk>" not in translation


def test_inference_config_special_tokens_apply_in_every_interface(translator, translation_data, corpus, tmp_path):
    state = torch.load(translator, weights_only=True)
    state["model"]["_extra_state"]["frame"].update(
        before=["{target}"],
        decoder_start="<s>",
        forced=["{source}"],
        search={"beam": 2, "max_len_b": 9},
        source_languages={"fr": ["▁le"]},
        target_languages={"en": ["▁the"], "de_DE": ["▁a", "▁cat"]},
    )
    torch.save(state, tmp_path / "model.pt")
    model = fairseq_plugin.load(tmp_path / "model.pt", "cpu")
    sources = [french for french, _ in read_pairs(corpus / "test.tsv")]
    ids = model.vocabularies.source.ids
    network = model.network

    def decode_greedily(source, prefix):
        encoder_output = network.encoder.encode(
            torch.tensor([[*prefix, *model.vocabularies.source.encode([source])[0], 2]])
        )
        output_ids = [0, ids["▁le"]]
        while output_ids[-1] != 2 and len(output_ids) < 11:
            hidden_states, _ = network.decoder.decode(torch.tensor([output_ids]), encoder_output)
            scores = network.decoder.output(hidden_states[len(output_ids) - 1])
            scores[[1, 2] if len(output_ids) == 2 else [1]] = -torch.inf
            output_ids.append(int(scores.argmax()))
        return model.vocabularies.target.decode(output_ids[2:])

    for language, prefix in ((None, [ids["▁the"]]), ("deu", [ids["▁a"], ids["▁cat"]])):
        assert model.translate(sources[:8], 1, as_is=True, target_lang=language) == [
            decode_greedily(source, prefix) for source in sources[:8]
        ]
    expected = model.translate(sources, as_is=True)
    assert (
        parse_output_lines(
            run_fairseq("generate", f"{translation_data} --task notes_translation --path {tmp_path}/model.pt"), "D"
        )
        == expected
    )
    upstream_output = run_fairseq(
        "generate", f"{translation_data} --path {tmp_path}/model.pt --beam 2 --max-len-b 9 --post-process sentencepiece"
    )
    assert parse_output_lines(upstream_output, "D") == expected
    with pytest.raises(
        fairseq_plugin.InputError, match="--target-lang es is not a language of this model; expected one of en, de_DE"
    ):
        model.translate("a", target_lang="es")
