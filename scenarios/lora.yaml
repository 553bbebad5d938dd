# Can Llama-3-8B be tuned with LoRA on two 24 GB cards?
version: 1
model:
  source: llama-3-8b
  lora: {rank: 16, targets: [q_proj, v_proj]}
cluster: {device: rtx4090, ranks: 2}
training: {sequence_length: 2048, precision: bf16-true, recompute: full}
sharding: ddp
