"""Cross-acoustic distillation: teach the model to ignore noise. It needs recordings, and no labels.

python examples/distill.py --config examples/configs/distill_qwen2_audio.yaml --dataset_name calls/
"""

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config

from trl_speech import (
    CrossAcousticDistillationConfig,
    CrossAcousticDistillationTrainer,
    augment_views,
    load_speech_dataset,
)

parser = TrlParser((ScriptArguments, ModelConfig, CrossAcousticDistillationConfig))
parser.set_defaults(dtype=None)  # the configs say bfloat16. With none, a GPU holds frozen weights as they were saved
data, model, args = parser.parse_args_and_config()
args.model_init_kwargs = {"dtype": model.dtype}

recordings = load_speech_dataset(data.dataset_name, split=data.dataset_train_split)
trainer = CrossAcousticDistillationTrainer(
    model=model.model_name_or_path,
    args=args,
    train_dataset=augment_views(recordings, args.num_views, args.seed),
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model()
