import pytest
import sacrebleu
import torch
from fairseq import checkpoint_utils
from fairseq.data import ConcatDataset, LanguagePairDataset
from support import (
    parse_output_lines,
    parse_validation_metric,
    read_pairs,
    run_cli_expect_error,
    run_fairseq,
    run_training,
)
from torch.utils.data import DataLoader

import fairseq_plugin
from fairseq_plugin.datasets.collation import install_fast_collater


def test_lstm_translation_matches_across_interfaces(lstm_translator, translation_data, corpus):
    sources, references = map(list, zip(*read_pairs(corpus / "test.tsv"), strict=True))
    model = fairseq_plugin.load(lstm_translator)
    translations = model.translate(sources)
    assert sacrebleu.corpus_bleu(translations, [references]).score > 70
    notes_output, upstream_output = (
        run_fairseq("generate", f"{translation_data} --task {task_name} --path {lstm_translator}")
        for task_name in ("notes_translation", "translation")
    )
    assert parse_output_lines(notes_output, "D") == translations == model.translate(sources, batch_size=1)
    assert parse_output_lines(notes_output, "H") == parse_output_lines(upstream_output, "H")
    assert sacrebleu.corpus_bleu(model.translate(sources, fast=True), [translations]).score > 90


def test_lstm_trains_without_attention(translation_data, tmp_path):
    flags = "--task notes_translation --arch notes_lstm --encoder-embed-dim 32 --encoder-hidden-size 32 --max-epoch 2"
    first_loss, second_loss = parse_validation_metric(
        run_training(translation_data, tmp_path, f"{flags} --decoder-attention 0 --lr 0.02 --max-tokens 400"), "loss"
    )
    assert second_loss < first_loss < 5
    assert "has no attention" in run_cli_expect_error(
        f"attention {tmp_path}/checkpoint_last.pt --output {tmp_path}/a.npz", "Il"
    )


@pytest.mark.parametrize("left_pad_source", [False, True])
def test_fast_collater_matches_upstream_collater(translator, left_pad_source):
    overrides = {"left_pad_source": left_pad_source, "left_pad_target": not left_pad_source}
    _, _, task = checkpoint_utils.load_model_ensemble_and_task([str(translator)], overrides)
    task.load_dataset("valid")
    dataset = task.dataset("valid")
    pairs = [dataset[index] for index in range(3, 30)]
    assert "collater" in vars(dataset)
    torch.testing.assert_close(dataset.collater(pairs), LanguagePairDataset.collater(dataset, pairs))

    source, target = (ConcatDataset([side, side], [2, 1]) for side in (dataset.src, dataset.tgt))
    concatenated_dataset = LanguagePairDataset(
        source, source.sizes, task.src_dict, target, target.sizes, task.tgt_dict, left_pad_source, not left_pad_source
    )
    indices = list(range(0, len(concatenated_dataset), 7))
    expected = concatenated_dataset.collater([concatenated_dataset[index] for index in indices])
    install_fast_collater(concatenated_dataset)
    torch.testing.assert_close(
        next(iter(DataLoader(concatenated_dataset, batch_sampler=[indices], collate_fn=concatenated_dataset.collater))),
        expected,
    )
