"""VIRBA: cross-acoustic GRPO with the four rewards.

python examples/grpo.py --config examples/configs/grpo_qwen2_audio.yaml \\
    --dataset_name views/train.jsonl --judge_model NAME --judge_base_url http://localhost:8000/v1
"""

from dataclasses import dataclass, field

from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config

from trl_speech import CrossAcousticGRPOConfig, CrossAcousticGRPOTrainer, load_speech_dataset
from trl_speech.judge import JudgeArguments
from trl_speech.rewards import resolve_rewards


@dataclass
class RewardArguments(JudgeArguments):
    reward_funcs: list[str] = field(default_factory=lambda: ["virba"])


parser = TrlParser((ScriptArguments, ModelConfig, CrossAcousticGRPOConfig, RewardArguments))
parser.set_defaults(dtype=None)  # the configs say bfloat16. With none, a GPU holds frozen weights as they were saved
data, model, args, rewards = parser.parse_args_and_config()
args.model_init_kwargs = {"dtype": model.dtype}
reward_funcs, args.reward_weights = resolve_rewards(rewards.reward_funcs, rewards.build(), args.reward_weights)

trainer = CrossAcousticGRPOTrainer(
    model=model.model_name_or_path,
    reward_funcs=reward_funcs,
    args=args,
    train_dataset=load_speech_dataset(data.dataset_name, split=data.dataset_train_split),
    peft_config=get_peft_config(model),
)
trainer.train()
trainer.save_model()
