"""VIRBA's warm-up: cross-entropy on each row's `reference`, averaged over its views.

python examples/sft.py --config examples/configs/sft_qwen2_audio.yaml \\
    --dataset_name views/train.jsonl
"""

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config

from trl_speech import SpeechSFTConfig, SpeechSFTTrainer, load_speech_dataset

parser = TrlParser((ScriptArguments, ModelConfig, SpeechSFTConfig))
parser.set_defaults(dtype=None)  # the configs say bfloat16. With none, a GPU holds frozen weights as they were saved
data, model, args = parser.parse_args_and_config()
args.model_init_kwargs = {"dtype": model.dtype}

trainer = SpeechSFTTrainer(
    model=model.model_name_or_path,
    args=args,
    train_dataset=load_speech_dataset(data.dataset_name, split=data.dataset_train_split),
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model()
