# Can Llama-3-70B be tuned with QLoRA on two 48 GB cards?
version: 1
model:
  source: llama-3-70b
  frozen_dtype: nf4
  double_quantization: true
  lora: {rank: 16, targets: all-linear}
cluster: {device: l40s, ranks: 2}
training:
  sequence_length: 2048
  precision: bf16-true
  recompute: full
  kernels: fused
  loss: fused
sharding: fsdp
checkpoint: {exclude_frozen_parameters: true}
