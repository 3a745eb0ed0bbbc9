"""The language direction is an argument of each call, so calls on one multilingual model do not affect each other."""

import random
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TRANSLATION_FLAGS, run_cli_ok, run_training

from fairseq_plugin.models.transformer import NotesTransformerModel
from fairseq_plugin.pipelines.special_tokens import build_special_token_ids

WORDS = {"en": ["one", "two", "three"], "fr": ["un", "deux", "trois"], "de": ["eins", "zwei", "drei"]}
TARGET_LANGUAGES = "fr", "de"
SOURCE_LINES = ["one two three two", "three one one two", "two two three one three"]
# Diverse beam search runs in upstream fairseq's generator.
SEARCH_FLAGS = {"plugin_search": {"beam": 2}, "upstream_search": {"beam": 2, "diverse_beam_groups": 2}}
BARRIER_TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A model that translates English number words into French and German."""
    directory = tmp_path_factory.mktemp("directions")
    rng = random.Random(0)
    for language in TARGET_LANGUAGES:
        number_rows = [rng.choices(range(3), k=rng.randint(3, 6)) for _ in range(400)]
        lines = (
            "\t".join(" ".join(WORDS[side][number] for number in numbers) for side in ("en", language))
            for numbers in number_rows
        )
        (directory / f"text.en-{language}.tsv").write_text("\n".join(lines) + "\n")
    paths = " ".join(f"{directory}/text.en-{language}.tsv" for language in TARGET_LANGUAGES)
    run_cli_ok(
        f"prepare translation --lang-pairs en-fr,en-de --train {paths} --tokenizer words --dest {directory}/data"
    )
    flags = "--max-update 60 --max-tokens 300 --dropout 0 --optimizer notes_muon --disable-validation --cpu"
    run_training(directory / "data", directory, f"{TRANSLATION_FLAGS} {flags}")
    return NotesTransformerModel.from_pretrained(directory, "checkpoint_last.pt")


@pytest.fixture(params=SEARCH_FLAGS)
def translate(request, hub):
    """Translates SOURCE_LINES into a given language. All calls share one generator and one model."""
    model = hub.models[0]
    generator = hub.task.build_generator([model], Namespace(max_len_b=8, **SEARCH_FLAGS[request.param]))
    assert generator.is_plain_beam_search == (request.param == "plugin_search")
    sentences = model.vocabularies.source.encode(SOURCE_LINES)

    def translate_into(language):
        special_ids = build_special_token_ids(model.inference_config, model.vocabularies, ["en", language])
        nbest_lists = generator.search(sentences, special_ids)
        translations = [model.vocabularies.target.decode(hypotheses[0].tokens) for hypotheses in nbest_lists]
        assert set(" ".join(translations).split()) <= set(WORDS[language]) and all(translations)
        return translations

    return translate_into


def test_alternating_directions_are_independent(translate):
    first_results = list(map(translate, TARGET_LANGUAGES))
    assert list(map(translate, TARGET_LANGUAGES * 2)) == first_results * 2


def test_concurrent_directions_are_independent(translate):
    expected = list(map(translate, TARGET_LANGUAGES))
    with ThreadPoolExecutor(len(TARGET_LANGUAGES)) as executor:
        assert list(executor.map(translate, TARGET_LANGUAGES * 8)) == expected * 8


@pytest.mark.parametrize("translate", ["upstream_search"], indirect=True)
def test_upstream_generator_keeps_its_direction_while_another_call_starts(hub, translate):
    expected = list(map(translate, TARGET_LANGUAGES))
    barrier = threading.Barrier(len(TARGET_LANGUAGES), timeout=BARRIER_TIMEOUT_SECONDS)

    def wait_for_other_thread(module, inputs):
        barrier.wait()

    # Both threads encode one batch for each source length, and neither proceeds until the other has started its batch.
    with (
        hub.models[0].network.encoder.layers[0].register_forward_pre_hook(wait_for_other_thread),
        ThreadPoolExecutor(len(TARGET_LANGUAGES)) as executor,
    ):
        assert list(executor.map(translate, TARGET_LANGUAGES)) == expected


@pytest.mark.parametrize("flags", SEARCH_FLAGS.values(), ids=SEARCH_FLAGS)
def test_hub_translate_does_not_change_default_direction(hub, flags):
    """fairseq's `generate` method takes no direction, so it shows the model's default one."""
    source_ids = hub.encode(SOURCE_LINES[0])

    def generate_default_direction():
        return hub.decode(hub.generate(source_ids, **flags)[0]["tokens"])

    expected = generate_default_direction()
    assert set(expected.split()) <= set(WORDS["fr"])
    assert set(hub.translate(SOURCE_LINES[0], target_lang="de", as_is=True, **flags).split()) <= set(WORDS["de"])
    assert generate_default_direction() == expected
