# @package _group_
# fairseq-train's CPU defaults for notes_bert_small.
# fairseq-hydra-train bypasses them, so they are repeated here.
common:
  user_dir: fairseq_plugin
  fp16_no_flatten_grads: true
task:
  _name: notes_masked_lm
  data: ???
model:
  _name: notes_bert_small
  dropout: 0.0
criterion:
  _name: notes_cross_entropy
optimizer:
  _name: notes_muon
  weight_decay: 0.05
lr_scheduler:
  _name: notes_linear
optimization:
  max_epoch: 10
  lr: [0.00141]
  clip_norm: 1.0
dataset:
  max_tokens: 2400
  num_workers: 0
checkpoint:
  load_checkpoint_on_all_dp_ranks: true
