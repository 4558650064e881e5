# trl-speech recipe examples/recipes/parabridge.yaml --dataset_name voices/ --output_dir parabridge
# It has not been run on the released weights.
description: ParaBridge, from a folder of unlabelled recordings to a report.

settings:
  dataset_name: ???
  model_name_or_path: Qwen/Qwen2-Audio-7B-Instruct
  model_family:
  scaffold: voice  # voice, background, voice_zh, background_zh, or your own text
  prompt:
  unlabelled: true  # give `--unlabelled false` with a manifest
  test_share: 0.1
  max_completion_length: 512

stages:
  # The command's defaults, the schedule and the adapter's size are those of the authors' released recipe.
  train:
    command: parabridge
    model_name_or_path: $model_name_or_path
    model_family: $model_family
    <<: &shared
      dataset_name: $dataset_name
      scaffold: $scaffold
      prompt: $prompt
      unlabelled: $unlabelled
      test_share: $test_share
      max_completion_length: $max_completion_length
    lr_scheduler_type: cosine
    warmup_steps: 0.1
    per_device_train_batch_size: 2
    use_peft: true
    lora_r: 64
    lora_alpha: 128
    lora_target_modules: all-linear
    save_steps: 100
    save_total_limit: 2

  report:
    command: eval
    model_name_or_path: [$model_name_or_path, $train]
    model_family: $model_family
    <<: *shared
