"""Models that preceded the Transformer: n-grams, the feed-forward language model, RNNs, LSTMs, word2vec and ELMo."""
