"""TRL 1.12's PPO on the first command's job, with the same prompts, scaled reward and savings.

Its lower blocks are frozen as ours are. It needs a value model, and has no KL controller.
"""

from dataclasses import dataclass

import torch
import transformers
from datasets import Dataset
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from minirlhf.common.flags import flag, parse
from minirlhf.common.settings import SENTIMENT, RolloutSettings
from minirlhf.pretrained import hardware
from minirlhf.run.script import load_queries, load_tokenizer


@dataclass(kw_only=True)
class Config(RolloutSettings):
    steps: int = flag(70, "to train for")
    lr: float = flag(2e-4, "at first; it then falls to 0")
    max_length: int = flag(1024, "of a row")
    train_layers: int = flag(3, "top blocks of the policy and the value model")
    kl_coef: float = flag(0.08, "beta")


cfg = parse(Config, None, __doc__, None)
hardware.use_huge_pages()
data = load_queries(cfg, load_tokenizer(cfg.model))
tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
name, _, label = SENTIMENT.partition(":")
reader = transformers.AutoTokenizer.from_pretrained(name)
judge = transformers.AutoModelForSequenceClassification.from_pretrained(name)
values_of, scale = ppo_trainer.get_reward, []


def get_reward(model, ids, *rest):
    """TRL's own would give the policy's ids to the classifier, which has another vocabulary."""
    if model is not judge:
        return values_of(model, ids, *rest)
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    logits = judge(**reader(texts, padding=True, return_tensors="pt")).logits
    scores = 2 * logits[:, judge.config.label2id[label]] - logits.sum(-1)  # its log-odds
    scale.extend([] if scale else torch.std_mean(scores))
    return None, (scores - scale[1]) / scale[0], None


def load(kind, **options):
    model = kind.from_pretrained(cfg.model, **options)
    trunk = model.transformer
    for part in (trunk.wte, trunk.wpe, trunk.h[: -cfg.train_layers]) * bool(cfg.train_layers):
        part.requires_grad_(False)
    return model


ppo_trainer.get_reward = get_reward
policy, reference = (load(transformers.AutoModelForCausalLM) for _ in range(2))
critic = load(transformers.AutoModelForSequenceClassification, num_labels=1)
torch.nn.init.zeros_(critic.score.weight)
prompts = Dataset.from_dict({"input_ids": [list(data.items[n].ids) for n in data.train]})
settings = {"learning_rate": cfg.lr, "kl_coef": cfg.kl_coef, "seed": cfg.seed, "temperature": 1.0}
settings |= {"total_episodes": cfg.steps * cfg.batch_size, "response_length": cfg.max_new_tokens}
settings |= {"per_device_train_batch_size": cfg.batch_size, "num_ppo_epochs": 1}
settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "stop_token": "eos"}
settings |= {"save_strategy": "no", "report_to": [], "num_sample_generations": 0}
PPOTrainer(
    args=PPOConfig(output_dir=cfg.out, optim="adamw_torch_fused", logging_steps=1, **settings),
    processing_class=tokenizer,
    model=policy,
    ref_model=reference,
    reward_model=judge,
    value_model=critic,
    train_dataset=prompts,
    eval_dataset=prompts,
).train()
for part in (policy, tokenizer):
    part.save_pretrained(f"{cfg.out}/model")
