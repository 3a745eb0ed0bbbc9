# @package _group_
# fairseq-train's CPU defaults for notes_skipgram on 10 million tokens.
# fairseq-hydra-train bypasses them, so they are repeated here.
common:
  user_dir: fairseq_plugin
  fp16_no_flatten_grads: true
task:
  _name: notes_word2vec
  data: ???
model:
  _name: notes_skipgram
criterion:
  _name: notes_negative_sampling
optimizer:
  _name: notes_adagrad
lr_scheduler:
  _name: notes_linear
optimization:
  max_epoch: 5
  lr: [0.35]
dataset:
  max_tokens: 65536
  num_workers: 0
  required_batch_size_multiple: 1
checkpoint:
  load_checkpoint_on_all_dp_ranks: true
