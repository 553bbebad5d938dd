# Where does a GRPO step's time go, when vLLM shares the trainer's devices as in verl?
model: {source: qwen3-8b, reference: true}
cluster: {device: h100-80gb, ranks: 8}
sharding: fsdp
training: {micro_batch_tokens: 16384, recompute: full, loss: in-place}
rl:
  prompts: 256
  generations: 8
  mini_batch: 512
  prompt_lengths: {mean: 200, max: 1024}
  response_lengths: {mean: 900, max: 4096}
  offload: [reference]
  engine: {memory_fraction: 0.6, sleep: true}
