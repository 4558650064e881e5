# trl-speech recipe examples/recipes/virba.yaml --dataset_name instructions.txt --output_dir virba
# It has not been run on the released weights.
description: VIRBA, from a text file of one instruction a line to a report.

settings:
  dataset_name: ???
  model_name_or_path: Qwen/Qwen2-Audio-7B-Instruct
  model_family:
  judge_model: Qwen/Qwen2.5-7B-Instruct  # it runs in the same process, unless judge_base_url names its server
  judge_base_url:
  test_share: 0.1
  max_completion_length: 512

stages:
  views:
    command: views
    dataset_name: $dataset_name
    test_share: $test_share
    num_views: 4
    fill_references: true
    judge_model: $judge_model
    judge_base_url: $judge_base_url

  # The rate and the schedule are the paper's. It trains for 3,000 steps of 512 rows, which suits only a large dataset.
  warmup:
    command: sft
    model_name_or_path: $model_name_or_path
    model_family: $model_family
    dataset_name: $views
    learning_rate: 1.0e-4
    lr_scheduler_type: cosine
    num_train_epochs: 1
    per_device_train_batch_size: 4
    gradient_accumulation_steps: 4
    use_peft: true
    lora_r: 64
    lora_alpha: 128
    lora_target_modules: all-linear
    save_steps: 100
    save_total_limit: 2

  # The command's defaults are the paper's: four views, 16 samples, and its rate and KL weight.
  train:
    command: grpo
    model_name_or_path: $warmup
    model_family: $model_family
    dataset_name: $views
    reward_funcs: virba
    judge_model: $judge_model
    judge_base_url: $judge_base_url
    max_completion_length: $max_completion_length
    num_train_epochs: 1
    gradient_accumulation_steps: 4
    save_steps: 50
    save_total_limit: 2

  report:
    command: eval
    model_name_or_path: [$model_name_or_path, $warmup, $train]
    model_family: $model_family
    dataset_name: $views
    judge_model: $judge_model
    judge_base_url: $judge_base_url
    max_completion_length: $max_completion_length
