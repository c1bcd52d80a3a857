"""Real models. Run with `pytest -m hub`."""

import pytest
import torch
from helpers import all_logits
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.common.settings import RewardSettings, Settings
from minirlhf.logits import logprobs
from minirlhf.pretrained import hardware, load_model, load_tokenizer, save_model
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample
from minirlhf.sampler import Sampling, generate
from minirlhf.tokenizer.exchanges import Exchange

pytestmark = pytest.mark.hub
transformers = pytest.importorskip("transformers")
MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = "The film opens in a small harbour town,"
RESPONSE = " where a retired teacher repairs boats and waits for a letter that never comes."


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_real_model_matches_transformers_and_so_does_its_export(name, tmp_path):
    model, tokenizer = load_model(name), load_tokenizer(name)
    save_model(model, tokenizer, tmp_path)
    (ids,) = tokenizer.prompts([PROMPT + RESPONSE])
    # In float64, since Pythia's logits are over 1,000, where fp32's own rounding reaches 0.01.
    for weight in model.compute_in(torch.float64).parameters():
        weight.data = weight.data.double()
    for source in (name, tmp_path):
        assert transformers.AutoTokenizer.from_pretrained(source).encode(PROMPT + RESPONSE) == ids
        theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        expected = theirs.double()(torch.tensor([ids])).logits[0]
        assert_close(all_logits(model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_auto_precision_stays_close_to_fp32(name, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    model, tokenizer = load_model(name), load_tokenizer(name)
    batch = pack([Row(tokenizer.prompts([PROMPT])[0], tokenizer.responses([PROMPT], [RESPONSE]))])
    exact = logprobs(model, batch)
    Loader(Settings(device="cpu")).place(model)
    assert (logprobs(model, batch) - exact).abs().mean() < hardware.TOLERANCE


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
@torch.no_grad()
def test_a_real_t5_matches_transformers_and_so_does_its_export(name, tmp_path):
    model, tokenizer = load_model(name), load_tokenizer(name)
    save_model(model, tokenizer, tmp_path)
    text = f"translate English to German: {PROMPT}{RESPONSE}"
    assert tokenizer.responses([""], ["use </s> here"], scored=True)[0].count(tokenizer.eos) == 1
    greedy = Sampling(40, tokenizer.stop_ids, temperature=0)
    (row,) = generate(model, tokenizer.prompts([text]), greedy, torch.zeros(1, 1, 40))
    batch = pack([row])
    logits = model(batch, batch.states) @ model.vocabulary_matrix().T
    for source in (name, tmp_path):
        words = transformers.AutoTokenizer.from_pretrained(source)
        theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
        inputs = words(text, return_tensors="pt")
        assert inputs.input_ids[0].tolist() == row.prompt
        written = theirs.generate(**inputs, max_new_tokens=40)
        answer = words.decode(written[0], skip_special_tokens=True)
        assert answer == tokenizer.decode(row.responses[0])
        assert tokenizer.responses([text], [answer]) == [words.encode(answer)]
        expected = theirs(**inputs, decoder_input_ids=written[:, :-1]).logits[0]
        assert_close(logits, expected, atol=1e-4, rtol=0)


def test_flan_t5_judges():
    options = RewardSettings(reward=[], judge_question="Is the response a positive review?")
    judge = Reward("judge:google/flan-t5-base", Loader(Settings(device="cpu")), options)
    good, bad = judge([Sample("The film is", text) for text in (" a delight.", " a dull mess.")])
    assert good > 0 > bad


def test_the_default_reward_matches_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reward = Reward(f"{name}:POSITIVE", Loader(Settings(device="cpu", precision="fp32")))
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        PROMPT + RESPONSE, return_tensors="pt"
    )
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits
    assert reward([Sample(PROMPT, RESPONSE)]).item() == pytest.approx(
        logits.diff().item(), abs=1e-4
    )


def test_a_real_chat_template_gives_transformers_ids():
    chat = [{"role": r, "content": f"{r} says"} for r in ("user", "assistant", "user", "assistant")]
    theirs = transformers.AutoTokenizer.from_pretrained(MODELS[2]).apply_chat_template(chat)
    asked = Exchange(chat[:-1], [chat[-1:]], taught=1)
    ((prompt, (rest,), _),) = load_tokenizer(MODELS[2]).exchanges([asked])
    assert prompt + rest == theirs["input_ids"][:-1]  # but for the newline after the end of turn


@pytest.mark.parametrize("name", [*MODELS, "google/flan-t5-small", "google-t5/t5-small"])
def test_a_real_tokenizer_gains_no_token_and_keeps_its_sentencepiece_file(name, tmp_path):
    source = transformers.AutoTokenizer.from_pretrained(name)
    save_model(
        load_model(name, "language" if "t5" in name else "new score"),
        load_tokenizer(name),
        tmp_path,
    )
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported.get_vocab() == source.get_vocab()
    assert exported.pad_token not in (None, exported.eos_token)
    assert (tmp_path / "spiece.model").exists() == ("t5" in name)
