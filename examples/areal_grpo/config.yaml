# GRPO on one CPU process. The command line adds actor.path, cluster.fileroot, total_train_steps and the learning rate.
experiment_name: sums
trial_name: regatta
total_train_steps: ???
total_train_epochs: 100
tokenizer_path: ${actor.path}
cluster:
  n_nodes: 1
  n_gpus_per_node: 0
  fileroot: ???
  name_resolve: {type: nfs, nfs_record_root: "${cluster.fileroot}/names"}
train_dataset: {path: sums, type: rl, batch_size: 2, num_workers: 0}
gconfig: {n_samples: 8, max_new_tokens: 14}

rollout:
  backend: sglang:d1 # Regatta answers SGLang's routes.
  experiment_name: ${experiment_name}
  trial_name: ${trial_name}
  consumer_batch_size: ${train_dataset.batch_size}
  max_head_offpolicyness: 0 # Each step trains on samples of the current weights, so its gap is only rounding.
  use_lora: ${actor.use_lora}

actor:
  backend: fsdp:d1
  experiment_name: ${experiment_name}
  trial_name: ${trial_name}
  path: ???
  dtype: float32
  attn_impl: sdpa
  disable_dropout: true
  gradient_checkpointing: false
  mb_spec: {max_tokens_per_mb: 512}
  optimizer: {lr: "???", lr_scheduler_type: constant, warmup_steps_proportion: 0}
  ppo_n_minibatches: 1
  kl_ctl: 0
  recompute_logprob: true
  use_decoupled_loss: true
  rejection_sampling: {upper: 5}
  reward_norm: {mean_level: group, std_level: group, group_size: "${gconfig.n_samples}"}
  use_lora: false
  lora_rank: 16
  lora_alpha: 32

saver: &files
  experiment_name: ${experiment_name}
  trial_name: ${trial_name}
  fileroot: ${cluster.fileroot}
recover: *files
evaluator: *files
stats_logger: *files
