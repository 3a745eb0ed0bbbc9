"""Export of word embeddings in the word2vec text format."""

import re
from pathlib import Path

from fairseq_plugin.checkpoint.files import read_validated_checkpoint
from fairseq_plugin.data.word_vectors import write_word_vectors
from fairseq_plugin.pipelines.word_vectors import WordVectors
from fairseq_plugin.text.vocabulary import Vocabularies

MAX_HEADER_BYTES = 40


def export_word_vectors(checkpoint_path: str, output_path: Path) -> None:
    """Writes the embeddings of the whole words in a checkpoint's vocabulary, most frequent first."""
    checkpoint = read_validated_checkpoint(checkpoint_path)
    word_vectors = WordVectors(checkpoint, Vocabularies.from_state(checkpoint.metadata.vocabularies).source)
    write_word_vectors(output_path, word_vectors.words, word_vectors.vectors.numpy())


def is_word2vec_text_file(path: Path) -> bool:
    """Whether the file starts with the format's header line: the word count and the dimension."""
    with path.open("rb") as file:
        return bool(re.fullmatch(rb"\d+ \d+\n", file.readline(MAX_HEADER_BYTES)))
