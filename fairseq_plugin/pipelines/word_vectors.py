"""Nearest-neighbour queries on a model's embedding matrix."""

from itertools import batched

import numpy as np
import torch
import torch.nn.functional as F

from fairseq_plugin.backends.batching import BatchOptions
from fairseq_plugin.checkpoint.embeddings import get_embedding_matrix
from fairseq_plugin.checkpoint.files import Checkpoint
from fairseq_plugin.pipelines.lines import RankedWords, map_nonblank_lines, validate_top_k
from fairseq_plugin.text.normalization import normalize_text
from fairseq_plugin.text.vocabulary import Vocabulary
from fairseq_plugin.utils.errors import InputError

SIGNS = {"+": 1.0, "-": -1.0, "\u2212": -1.0, "\u2013": -1.0}
QUERY_BATCH_SIZE = 128

type Query = list[tuple[int, float]]  # the row index and the sign of each term


class WordVectors:
    """The whole words that have a trained embedding, most frequent first, and their `vectors` [words, D]."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        embedding_matrix, self.min_count = get_embedding_matrix(checkpoint)
        self.vocabulary = vocabulary
        word_to_id = vocabulary.build_word_to_id(self.min_count)
        self.words = list(word_to_id)
        self.word_to_row = {word: row for row, word in enumerate(self.words)}
        self.vectors = embedding_matrix[list(word_to_id.values())].float()

    def get_row_index(self, word: str) -> int:
        """Returns the index of `word` in `vectors`, or raises InputError with the reason that it has none."""
        if word in self.word_to_row:
            return self.word_to_row[word]
        pieces = self.vocabulary.tokenizer.tokenize([word])[0]
        if len(pieces) == 1 and pieces[0] in self.word_to_row:  # the tokenizer folds case or accents
            return self.word_to_row[pieces[0]]
        if len(pieces) > 1:
            reason = f"it splits into the subwords {' '.join(pieces)}; prepare --tokenizer words keeps words whole"
        elif word.lower() in self.word_to_row:
            reason = f"the vocabulary is case-sensitive; try {word.lower()!r}"
        elif word in self.vocabulary.ids:
            reason = f"its count in the training text is below --min-count {self.min_count}"
        else:
            reason = "it is not in the vocabulary"
        raise InputError(f"the model has no vector for {word!r}: {reason}")

    def parse_query(self, text: str) -> Query:
        """Parses a sum such as "king - man + woman". A sign is an operator only if a word follows it."""
        words = normalize_text(text).split()
        query = []
        sign = 1.0
        for index, word in enumerate(words):
            if word in SIGNS and index < len(words) - 1:
                sign *= SIGNS[word]
            else:
                query.append((self.get_row_index(word), sign))
                sign = 1.0
        return query

    def find_similar_words(self, lines: list[str], batch_options: BatchOptions, top: int) -> list[RankedWords]:
        """Returns the `top` nearest words to the query on each line, with their cosines. A blank line gives []."""
        validate_top_k(top)
        queries = map_nonblank_lines(lines, self.parse_query)
        ranking_by_line = dict(zip(queries, self._find_neighbours(list(queries.values()), top), strict=True))
        batch_options.on_progress(1)
        return [ranking_by_line.get(index, []) for index in range(len(lines))]

    def _find_neighbours(self, queries: list[Query], top: int) -> list[RankedWords]:
        """Ranks words by their cosine to the signed sum of each query's unit vectors, excluding the query's words."""
        unit_vectors = F.normalize(self.vectors)
        rankings = []
        for batch in batched(queries, QUERY_BATCH_SIZE, strict=False):
            terms = [(index, row, sign) for index, query in enumerate(batch) for row, sign in query]
            query_indices, term_rows, signs = map(torch.tensor, zip(*terms, strict=True))
            query_vectors = unit_vectors.new_zeros(len(batch), unit_vectors.shape[1])
            query_vectors.index_add_(0, query_indices, unit_vectors[term_rows] * signs[:, None])
            cosines = F.normalize(query_vectors) @ unit_vectors.t()
            cosines[query_indices, term_rows] = -np.inf
            topk = cosines.topk(min(top, len(unit_vectors)))
            for rows, values in zip(topk.indices.tolist(), topk.values.tolist(), strict=True):
                neighbours = zip(rows, values, strict=True)
                rankings.append([(self.words[row], cosine) for row, cosine in neighbours if cosine > -np.inf])
        return rankings
