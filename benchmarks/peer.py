"""The peer's side: TRL's trainers with no dropout or recomputation, and transformers' generate."""

import peft
import torch
import transformers
import trl
from datasets import Dataset
from torch.utils.data import DataLoader
from work import EPOCHS, GROUP, Clock, Work

work = Work.given()
clock = Clock(work)
torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side: it plans anew for every shape
half = torch.bfloat16 if work.precision == "bf16" else torch.float32
config = transformers.AutoConfig.from_pretrained(work.model)
tokenizer = transformers.AutoTokenizer.from_pretrained(
    work.reward if work.task == "rm" else work.model
)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
LanguageModel = transformers.AutoModelForCausalLM
if config.is_encoder_decoder:
    LanguageModel = transformers.AutoModelForSeq2SeqLM
Classifier = transformers.AutoModelForSequenceClassification


def load(kind, name, trained):
    """As on our side, trained weights are fp32, and frozen ones are in the type of the products."""
    model = kind.from_pretrained(name, dtype=torch.float32 if trained else half).to(work.device)
    trl.trainer.utils.disable_dropout_in_model(model)
    for module in model.modules():
        for key in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, key, None), float):
                setattr(module, key, 0.0)
    return model


class Tick(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if work.task not in ("rloo", "grpo") or state.global_step % EPOCHS == 0:
            clock.tick()
        if len(clock.ends) == work.steps:
            clock.report(version=f"TRL {trl.__version__}")
            raise SystemExit


def sample():
    model = load(LanguageModel, work.model, trained=False)
    prompts = [row["prompt"] for row in work.rows()]
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    for step in range(work.steps):
        batch = prompts[step * work.batch : (step + 1) * work.batch]
        ids = tokenizer(batch, padding=True, padding_side="left", return_tensors="pt")
        model.generate(**ids.to(work.device), max_new_tokens=work.new_tokens, **options)
        clock.tick()
    clock.report(version=f"transformers {transformers.__version__}")


def seq2seq_dpo(policy):
    """TRL's DPOTrainer takes decoders only, so this is its step, written out on transformers."""
    reference, rows = load(LanguageModel, work.model, trained=False), work.rows()
    adam = torch.optim.AdamW(policy.parameters(), 1e-6, fused=True)
    for step in range(work.steps):
        for start in range(step * work.batch, (step + 1) * work.batch, work.micro_batch):
            part = rows[start : start + work.micro_batch]
            texts = [row[key] for key in ("chosen", "rejected") for row in part]
            inputs, answers = (
                tokenizer(x, padding=True, return_tensors="pt").to(work.device)
                for x in ([row["prompt"] for row in part] * 2, texts)
            )
            sums = []
            for model in (policy, reference.requires_grad_(False)):
                previous = model.prepare_decoder_input_ids_from_labels(answers.input_ids)
                with torch.autocast(work.device, torch.bfloat16, half == torch.bfloat16):
                    logits = model(**inputs, decoder_input_ids=previous, use_cache=False).logits
                logp = trl.trainer.utils.selective_log_softmax(logits, answers.input_ids)
                sums.append((logp * answers.attention_mask).sum(-1))
            chosen, rejected = (sums[0] - sums[1]).chunk(2)
            (-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        clock.tick()
    clock.report(version=f"transformers {transformers.__version__}")


def train():
    settings = {
        "output_dir": f"{work.folder}/run",
        "per_device_train_batch_size": work.micro_batch,
        "gradient_accumulation_steps": work.batch // work.micro_batch,
        "learning_rate": 1e-6,
        "bf16": half == torch.bfloat16,
        "use_cpu": work.device == "cpu",
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": [],
    }
    rows = work.rows()
    parts = {"processing_class": tokenizer, "callbacks": [Tick()]}
    if work.lora_rank:
        parts["peft_config"] = peft.LoraConfig(r=work.lora_rank, target_modules="all-linear")
    if work.task == "rm":
        policy = load(Classifier, work.reward, not work.lora_rank)
    else:
        policy = load(LanguageModel, work.model, not work.lora_rank)
    if config.is_encoder_decoder:
        return seq2seq_dpo(policy)
    if work.task in ("dpo", "ppo"):
        parts["ref_model"] = None if work.lora_rank else load(LanguageModel, work.model, False)

    if work.task == "ppo":
        from trl.experimental.ppo import PPOConfig as Config
        from trl.experimental.ppo import PPOTrainer as Trainer

        tokenizer.padding_side = "left"
        rows = [{"input_ids": tokenizer(row["prompt"]).input_ids} for row in rows]
        settings |= {"response_length": work.new_tokens, "num_ppo_epochs": EPOCHS}
        settings |= {"temperature": 1.0, "stop_token": "eos", "num_sample_generations": 0}
        parts["reward_model"] = load(Classifier, work.reward, trained=False)
        parts["value_model"] = critic = load(Classifier, work.reward, not work.lora_rank)
        if work.lora_rank:  # TRL adapts only the policy
            peft.inject_adapter_in_model(parts["peft_config"], critic.base_model)
        if half == torch.bfloat16:  # its PPO ignores bf16=True, and would run in fp32
            for model in (policy, critic.base_model, critic.score):
                model.forward = torch.autocast(work.device, half)(model.forward)
        parts["eval_dataset"] = Dataset.from_list(rows)
    else:
        name = "Reward" if work.task == "rm" else work.task.upper()
        Config, Trainer = getattr(trl, f"{name}Config"), getattr(trl, f"{name}Trainer")
    if work.task in ("rloo", "grpo"):
        settings |= {"max_completion_length": work.new_tokens, "num_iterations": EPOCHS}
        settings |= {"num_generations": GROUP, "beta": 0.05, "shuffle_dataset": False}
        parts["reward_funcs"] = load(Classifier, work.reward, trained=False)
    if work.task in ("sft", "rm", "dpo"):
        settings |= {"max_length": 2048}
    data = Dataset.from_list(rows)
    trainer = Trainer(model=policy, args=Config(**settings), train_dataset=data, **parts)
    if work.task == "ppo":  # which has no setting for rows in order
        trainer.dataloader = DataLoader(data, work.batch, collate_fn=trainer.data_collator)
    if getattr(trainer, "ref_model", None) is not None:
        trainer.ref_model.to(half)
    trainer.train()


sample() if work.task == "sample" else train()
