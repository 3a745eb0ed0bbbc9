"""Import and export of RoBERTa, XLM-R, DistilBERT and sentence-transformers models, on small random weights."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from fairseq import checkpoint_utils
from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
from support import (
    SMALL_ENCODER_FLAGS,
    randomize_parameters,
    run_cli_expect_error,
    run_cli_ok,
    run_fairseq,
    run_training,
)

import fairseq_plugin
from fairseq_plugin.backends.batching import pad_batch
from fairseq_plugin.convert.huggingface.encoder_vocabulary import compute_external_token_ids
from fairseq_plugin.pipelines.classification import ClassificationPipeline
from fairseq_plugin.utils.symbols import PAD

LINES = ["She likes the cat.", "I am  not a zebra, é 😀 ", "today"]
PAIRS = list(zip(LINES, LINES[::-1], strict=True))
MODEL_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 66}
HEAD_CONFIGS = {
    "ForMaskedLM": {},
    "ForSequenceClassification": {"num_labels": 3},
    "ForTokenClassification": {"id2label": {0: "O", 1: "I-X", 2: "B-X"}},
}
LEGACY_TOKENIZER_FILES = {"Roberta": "merges.txt", "XLMRoberta": "sentencepiece.bpe.model"}


@pytest.fixture(scope="module")
def tokenizer_directory(tmp_path_factory, corpus):
    """Contains the files of a GPT-2 tokenizer and a SentencePiece model."""
    directory = tmp_path_factory.mktemp("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(str(corpus / "train.tsv"), vocab_size=400, show_progress=False)
    tokenizer.add_tokens(["<|endoftext|>"])
    tokenizer.save_model(str(directory))
    (directory / "encoder.json").write_text(json.dumps(tokenizer.get_vocab()))
    model_prefix = str(directory / "sentencepiece.bpe")
    sentencepiece.SentencePieceTrainer.train(input=corpus / "train.tsv", model_prefix=model_prefix, vocab_size=120)
    return directory


def build_tokenizer(family, tokenizer_directory):
    if family == "Roberta":
        bpe_tokens = json.loads((tokenizer_directory / "vocab.json").read_text())
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *bpe_tokens, "<mask>"]
        merges = [tuple(line.split()) for line in (tokenizer_directory / "merges.txt").read_text().splitlines()[1:]]
        return transformers.RobertaTokenizer({token: token_id for token_id, token in enumerate(tokens)}, merges)
    if family == "XLMRoberta":
        return transformers.XLMRobertaTokenizer.from_pretrained(tokenizer_directory)
    tokens = "[PAD] x y [UNK] [CLS] [SEP] [MASK] she like ##s the cat . i am not a , e today".split()
    return transformers.BertTokenizer({token: token_id for token_id, token in enumerate(tokens)})


def save_random_encoder(directory, tokenizer_directory, family, head, **config_overrides):
    tokenizer = build_tokenizer(family, tokenizer_directory)
    sizes = {**MODEL_SIZES, "hidden_dim" if family == "DistilBert" else "intermediate_size": 48}
    if "Roberta" in family:
        sizes["type_vocab_size"] = 1
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), **sizes, **config_overrides)
    model = randomize_parameters(getattr(transformers, family + head)(config))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def import_model(directory, import_arguments=None):
    run_cli_ok(f"import {import_arguments or directory} --output {directory}/imported.pt")
    return fairseq_plugin.load(directory / "imported.pt", "cpu")


def encode_pairs_with_plugin(model):
    model.vocabularies.text_column_count = 2
    pipeline = ClassificationPipeline(model.pipeline.backend, model.vocabularies, model.pipeline.inference_config)
    return pad_batch([pipeline.encode("\t".join(pair)) for pair in PAIRS])


def encode_pairs_with_transformers(tokenizer):
    first_texts, second_texts = map(list, zip(*PAIRS, strict=True))
    return tokenizer(first_texts, second_texts, padding=True, return_tensors="pt")


def export_and_run(directory, class_name, checkpoint_filename="imported.pt"):
    """Returns the exported tokenizer's batch for PAIRS, and the exported model's output."""
    export_directory = directory / "export"
    run_cli_ok(f"export {directory / checkpoint_filename} --format huggingface --output {export_directory} --overwrite")
    assert json.loads((export_directory / "config.json").read_text())["architectures"] == [class_name]
    batch = encode_pairs_with_transformers(transformers.AutoTokenizer.from_pretrained(export_directory))
    return batch, getattr(transformers, class_name).from_pretrained(export_directory)(**batch)[0]


@torch.no_grad()
@pytest.mark.parametrize("head", HEAD_CONFIGS)
@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "DistilBert"])
def test_import_and_export_match_transformers_ids_and_logits(tmp_path, tokenizer_directory, family, head):
    reference, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, family, head, **HEAD_CONFIGS[head])
    model = import_model(tmp_path)
    batch = encode_pairs_with_transformers(tokenizer)
    tokens = encode_pairs_with_plugin(model)
    external_ids = torch.tensor(compute_external_token_ids(model.vocabularies.source.tokenizer, len(tokenizer)))
    assert torch.equal(external_ids[tokens], batch.input_ids)

    expected = reference(**batch).logits
    non_padding_mask = tokens != PAD
    if head == "ForMaskedLM":
        actual = model.network.compute_masked_lm_logits(tokens, non_padding_mask)
        torch.testing.assert_close(actual, expected[non_padding_mask][:, external_ids], atol=1e-4, rtol=0)
        masked_line = "She <mask> the <mask>."
        reference_ids = tokenizer(masked_line.replace("<mask>", tokenizer.mask_token)).input_ids
        expected_ids = [token_id for token_id in reference_ids if tokenizer.convert_ids_to_tokens(token_id) != "Ġ"]
        assert external_ids[model.pipeline.encode(masked_line)].tolist() == expected_ids
    elif head == "ForTokenClassification":
        actual = model.network.compute_tag_logits(tokens)
        torch.testing.assert_close(actual, expected[non_padding_mask], atol=1e-5, rtol=0)
    else:
        torch.testing.assert_close(model.network.compute_class_logits(tokens), expected, atol=1e-5, rtol=0)

    exported_batch, exported_logits = export_and_run(tmp_path, family + head)
    assert torch.equal(exported_batch.input_ids, batch.input_ids)
    if exported_logits.dim() == 3:
        exported_logits, expected = exported_logits[non_padding_mask], expected[non_padding_mask]
    torch.testing.assert_close(exported_logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", LEGACY_TOKENIZER_FILES)
def test_legacy_tokenizer_files_give_the_same_ids(tmp_path, tokenizer_directory, family):
    _, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, family, "Model")
    (tmp_path / "tokenizer.json").unlink()
    shutil.copy(tokenizer_directory / LEGACY_TOKENIZER_FILES[family], tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps(tokenizer.get_vocab()))
    expected = encode_pairs_with_transformers(tokenizer).input_ids
    assert encode_pairs_with_plugin(import_model(tmp_path)).tolist() == expected.tolist()


@torch.no_grad()
def test_roberta_regressor_preserves_scores_and_pair_template_after_fine_tuning(tmp_path, tokenizer_directory):
    head = "ForSequenceClassification"
    reference, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, "Roberta", head, num_labels=1)
    lines = ["\t".join(pair) for pair in PAIRS]
    batch = encode_pairs_with_transformers(tokenizer)
    expected = reference(**batch).logits.flatten().tolist()
    assert import_model(tmp_path).classify(lines) == pytest.approx(expected, abs=1e-5)

    table_path = tmp_path / "table"
    table_path.write_text("".join(f"{line}\t{index}.5\n" for index, line in enumerate(lines)))
    run_cli_ok(
        f"prepare classification --train {table_path} --valid {table_path} --text-columns 1,2 --label-column 3 "
        f"--vocab-from {tmp_path}/imported.pt --dest {tmp_path}/data"
    )
    with torch.enable_grad():
        flags = f"--task notes_classification --arch notes_bert_base --init-from {tmp_path}/imported.pt --max-update 2"
        run_training(tmp_path / "data", tmp_path, flags)
    exported_batch, exported_scores = export_and_run(tmp_path, f"Roberta{head}", "checkpoint_last.pt")
    assert exported_batch.input_ids.tolist() == batch.input_ids.tolist()
    fine_tuned_model = fairseq_plugin.load(tmp_path / "checkpoint_last.pt")
    assert fine_tuned_model.classify(lines) == pytest.approx(exported_scores.flatten().tolist(), abs=1e-5)


def write_sentence_transformers_files(directory, pooling_mode, last_module):
    module_paths = {"Transformer": "", "Pooling": "1_Pooling", last_module: f"2_{last_module}"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{name}"} for name, path in module_paths.items()]
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling_mode}": True}))
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 16}))


@torch.no_grad()
@pytest.mark.parametrize("pooling_mode", ["mean_tokens", "cls_token", "max_tokens"])
def test_sentence_transformers_pooling_round_trip(tmp_path, tokenizer_directory, pooling_mode):
    reference, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, "Bert", "Model")
    write_sentence_transformers_files(tmp_path, pooling_mode, "Normalize")
    model = import_model(tmp_path)
    for line, embedding in zip(LINES, model.embed(LINES), strict=True):
        states = reference(**tokenizer(line, return_tensors="pt")).last_hidden_state[0]
        expected = {"mean_tokens": states.mean(0), "cls_token": states[0], "max_tokens": states.amax(0)}[pooling_mode]
        np.testing.assert_allclose(embedding, expected / expected.norm(), atol=1e-6)
    long_line = "the cat " * 20
    assert np.linalg.norm(model.embed(long_line)) == pytest.approx(1)
    assert model.pipeline.window_splitter.max_length == 16
    for _ in range(2):  # the second export overwrites the pooling subdirectory
        export_and_run(tmp_path, "BertModel")
    np.testing.assert_allclose(import_model(tmp_path / "export").embed(long_line), model.embed(long_line))


@torch.no_grad()
def test_sentence_transformers_truncate_dim_follows_normalization(tmp_path, tokenizer_directory):
    reference, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, "Bert", "Model")
    write_sentence_transformers_files(tmp_path, "cls_token", "Normalize")
    (tmp_path / "config_sentence_transformers.json").write_text('{"truncate_dim": 8}')
    state = reference(**tokenizer(LINES[0], return_tensors="pt")).last_hidden_state[0, 0]
    expected = (state / state.norm())[:8]
    np.testing.assert_allclose(import_model(tmp_path).embed(LINES[0]), expected, atol=1e-6)
    export_and_run(tmp_path, "BertModel")
    np.testing.assert_allclose(import_model(tmp_path / "export").embed(LINES[0]), expected, atol=1e-6)


@torch.no_grad()
def test_sentence_transformers_cross_encoder(tmp_path, tokenizer_directory):
    """The files are those that sentence-transformers 6 writes."""
    head = "ForSequenceClassification"
    reference, tokenizer = save_random_encoder(tmp_path, tokenizer_directory, "Bert", head, num_labels=1)
    transformer_config = {"transformer_task": "sequence-classification", "module_output_name": "scores"}
    for filename, content in {
        "modules.json": [{"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}],
        "sentence_bert_config.json": transformer_config,
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "activation_fn": "torch.nn.modules.activation.Sigmoid",
        },
    }.items():
        (tmp_path / filename).write_text(json.dumps(content))
    expected = reference(**encode_pairs_with_transformers(tokenizer)).logits.flatten().tolist()
    assert import_model(tmp_path).classify(["\t".join(pair) for pair in PAIRS]) == pytest.approx(expected, abs=1e-5)

    transformer_config["processing_kwargs"] = {"text": {"add_special_tokens": False}}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(transformer_config))
    assert "unsupported processing_kwargs" in run_cli_expect_error(f"import {tmp_path} --output {tmp_path}/other.pt")


def test_sentence_transformers_dense_module_is_rejected(tmp_path, tokenizer_directory):
    save_random_encoder(tmp_path, tokenizer_directory, "Bert", "Model")
    write_sentence_transformers_files(tmp_path, "mean_tokens", "Dense")
    assert "unsupported module 'Dense'" in run_cli_expect_error(f"import {tmp_path} --output {tmp_path}/imported.pt")


def load_upstream_tokenizer(family, tokenizer_directory):
    """Returns the symbols of fairseq's dictionary, and a function from a line to its space-separated symbols."""
    if family == "Roberta":
        encoder = get_encoder(tokenizer_directory / "encoder.json", tokenizer_directory / "merges.txt")
        return sorted(encoder.decoder, reverse=True), lambda line: " ".join(map(str, encoder.encode(line)))
    processor = sentencepiece.SentencePieceProcessor(str(tokenizer_directory / "sentencepiece.bpe.model"))
    symbols = processor.id_to_piece(list(range(3, len(processor))))
    return symbols, lambda line: " ".join(processor.encode(line, out_type=str))


@pytest.mark.parametrize("family", LEGACY_TOKENIZER_FILES)
def test_import_and_export_upstream_roberta(tmp_path, tokenizer_directory, family):
    symbols, tokenize_line = load_upstream_tokenizer(family, tokenizer_directory)
    (tmp_path / "symbols").write_text("".join(f"{symbol} 1\n" for symbol in symbols))
    (tmp_path / "input0.txt").write_text("\n".join(map(tokenize_line, LINES)))
    (tmp_path / "label.txt").write_text("yes\nno\nno\n")
    for column, dictionary_flag in (("input0", f"--srcdict {tmp_path}/symbols"), ("label", "")):
        split_flags = f"--trainpref {tmp_path}/{column}.txt --validpref {tmp_path}/{column}.txt"
        run_fairseq("preprocess", f"--only-source {split_flags} {dictionary_flag} --destdir {tmp_path}/{column}")
    common_flags = (
        f"--arch roberta {SMALL_ENCODER_FLAGS} --max-positions 64 --optimizer adam --lr 0.02 --batch-size 3 "
        "--max-update 2 --disable-validation"
    )
    masked_lm_flags = (
        "--task masked_lm --criterion masked_lm --sample-break-mode eos --tokens-per-sample 64 --mask-prob 0.5"
    )
    classification_flags = (
        "--task sentence_prediction --criterion sentence_prediction --num-classes 2 --init-token 0 --separator-token 2"
    )
    texts = [f"<s> {tokenize_line(first)} </s> </s> {tokenize_line(second)}" for first, second in PAIRS]

    for head, data_directory, task_flags in (
        ("ForMaskedLM", tmp_path / "input0", masked_lm_flags),
        ("ForSequenceClassification", tmp_path, classification_flags),
    ):
        model_directory = data_directory / "model"
        run_training(data_directory, model_directory, f"{common_flags} {task_flags}")
        shutil.copy(tokenizer_directory / LEGACY_TOKENIZER_FILES[family], model_directory)
        checkpoint_path = model_directory / "checkpoint_last.pt"
        (reference,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint_path)])
        reference.eval()
        model = import_model(model_directory, f"{checkpoint_path} --data {data_directory}")
        dictionary = task.source_dictionary
        tokens = pad_batch([dictionary.encode_line(text, add_if_not_exist=False).tolist() for text in texts])
        assert torch.equal(encode_pairs_with_plugin(model), tokens)
        with torch.no_grad():
            exported_batch, exported_logits = export_and_run(model_directory, family + head)
            if head == "ForMaskedLM":
                expected = reference(tokens)[0][tokens != PAD]
                actual = model.network.compute_masked_lm_logits(tokens, tokens != PAD)
                exported_logits = exported_logits[tokens != PAD]
            else:
                expected = reference(tokens, classification_head_name="sentence_classification_head")[0]
                actual = model.network.compute_class_logits(tokens)
                assert model.labels == ["no", "yes"]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        assert torch.equal(exported_batch.input_ids, tokens)
        torch.testing.assert_close(exported_logits, expected, atol=1e-4, rtol=0)
