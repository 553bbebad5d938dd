# Does full DPO of Llama-3-8B, with its reference model, fit on four 80 GB cards?
version: 1
model: {source: llama-3-8b, reference: true}
cluster: {device: a100-80gb, ranks: 4}
training:
  sequence_length: 2048
  micro_batch: 2  # One pair: the chosen answer and the rejected one.
  recompute: full
sharding:
  framework: deepspeed
  options: {bf16: {enabled: true}, zero_optimization: {stage: 3}}
