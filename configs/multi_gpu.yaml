# Several GPUs, with accelerate/multi_gpu.yaml. Not yet run on any: see docs/scaling.md.
model_name_or_path: Qwen/Qwen3-4B
max_completion_length: 1024  # room to reason
sample_candidates: false  # a bare answer would leave the reasoning out
format_warmup_steps: 0  # so would the warm-up; this model follows the format as it is
negative_advantages: true
lora_layers: 0
use_muon: false
learning_rate: 2.0e-5
max_steps: 200
num_generations: 8
max_eval_examples: 120
prompts_per_step: 32  # over all processes
save_steps: 10  # the launcher kills workers soon after Ctrl-C, perhaps before a step ends
tree_token_budget: 4096
activation_checkpointing: true
