"""Every family against transformers: loading, exporting and scoring."""

import json

import pytest
import torch
from helpers import CHATML, DECODERS, SIZES, all_logits, byte_tokenizer, edit_json, reward_model
from torch.testing import assert_close

from minirlhf.common.settings import Settings
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample
from minirlhf.tokenizer.new import EOS

transformers = pytest.importorskip("transformers")
CausalLM = transformers.AutoModelForCausalLM
Classifier = transformers.AutoModelForSequenceClassification
IDS = torch.randint(280, (90,), generator=torch.manual_seed(0)).tolist()
LOADER = Loader(Settings(device="cpu", precision="fp32"))
BERT = SIZES | {"intermediate_size": 48, "max_position_embeddings": 40}
ENCODERS = {
    "bert": BERT,
    "roberta": BERT | {"type_vocab_size": 1},
    "distilbert": BERT | {"hidden_dim": 48},
}


def theirs(kind, source, folder, **saving):
    """A random model saved by transformers, in which no bias is 0 and no gain 1."""
    source = json.loads(json.dumps(source))
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(source.pop("model_type"), **source))
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving)
    return model.eval()


def decoder(name, folder, specials=(EOS,), **saving):
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    model = theirs(CausalLM, DECODERS[name] | ids, folder, **saving)
    fast = transformers.PreTrainedTokenizerFast
    fast(tokenizer_object=byte_tokenizer(specials), eos_token=EOS, pad_token=EOS).save_pretrained(
        folder
    )
    return model


def reload(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", DECODERS)
def test_logits_match_when_loaded_and_again_when_exported(name, tmp_path):
    expected = decoder(name, tmp_path / "in")(torch.tensor([IDS])).logits[0]
    ours = load_model(tmp_path / "in")
    assert_close(all_logits(ours, IDS), expected, atol=1e-4, rtol=0)

    save_model(ours, load_tokenizer(tmp_path / "in"), tmp_path / "out")
    assert_close(reload(CausalLM, tmp_path / "out")(torch.tensor([IDS])).logits[0], expected)

    (tmp_path / "in/config.json").write_text(json.dumps(DECODERS[name]))  # the older spelling
    assert_close(all_logits(load_model(tmp_path / "in"), IDS), expected, atol=1e-4, rtol=0)


def test_sharded_bare_and_pickled_checkpoints_load(tmp_path):
    model = decoder("opt", tmp_path, max_shard_size="20KB")
    expected = model(torch.tensor([IDS])).logits[0]
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_close(all_logits(load_model(tmp_path), IDS), expected, atol=1e-4, rtol=0)
    for file in tmp_path.glob("model*"):
        file.unlink()
    for state in (model.state_dict(), model.model.state_dict()):
        torch.save(state, tmp_path / "pytorch_model.bin")
        assert_close(all_logits(load_model(tmp_path), IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "opt-350m", "neox", "llama"])
def test_an_exported_reward_model_scores_the_same_in_a_padded_batch(name, tmp_path):
    decoder(name, tmp_path / "lm", specials=(EOS, "<|im_start|>", "<|im_end|>"))
    edit_json(tmp_path / "lm/tokenizer_config.json", chat_template=CHATML)
    folder = reward_model(tmp_path / "lm", tmp_path / "rm")
    question = [{"role": "user", "content": "Tea?"}]
    samples = [Sample("a pear", " is good"), Sample("tea", ""), Sample(question, "A teapot.")]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [*question, {"role": "assistant", "content": "A teapot."}]
    texts = [
        f"a pear is good{EOS}",
        f"tea{EOS}",
        tokenizer.apply_chat_template(chat, tokenize=False),
    ]
    expected = reload(Classifier, folder)(**tokenizer(texts, padding=True, return_tensors="pt"))
    assert_close(
        Reward(str(folder), LOADER)(samples).float(), expected.logits[:, 0], atol=1e-4, rtol=0
    )


def classifier(name, folder, labels=("bad", "fine", "good")):
    """With its tokenizer in the older form, which has no tokenizer.json."""
    source = ENCODERS[name] | {"model_type": name, "id2label": dict(enumerate(labels))}
    model = theirs(Classifier, source, folder)
    if name == "roberta":
        byte_tokenizer(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]).model.save(str(folder))
    else:
        pieces = "[PAD] [UNK] [CLS] [SEP] [MASK] a pear tea ##pot is good bad [ ] sep".split()
        (folder / "vocab.txt").write_text("\n".join(pieces))
    return model


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("pair", [False, True])
def test_a_classifier_gives_the_log_odds_of_its_label(name, pair, tmp_path):
    model = classifier(name, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    samples = [Sample("A pear", " is good"), Sample("Teapot " * 30, "is bad"), Sample("tea", " a")]
    scores = Reward(f"{tmp_path}:fine" + ":pair" * pair, LOADER)(samples)
    tokenizer.truncation_side = "right" if pair else "left"
    for sample, score in zip(samples, scores, strict=True):
        texts = [sample.prompt, sample.response] if pair else [sample.prompt + sample.response]
        limit = 38 if name == "roberta" else 40
        inputs = tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")
        expected = model(**inputs).logits.double().softmax(-1)[0, 1].logit()
        assert score.item() == pytest.approx(expected.item(), abs=1e-4)


def test_a_label_is_found_by_name_and_not_by_place(tmp_path):
    model = classifier("bert", tmp_path / "a", ["bad", "good"])
    classifier("bert", tmp_path / "b", ["good", "bad"])
    for weight in model.classifier.parameters():
        weight.data = weight.data.flip(0)
    model.config.id2label, model.config.label2id = {0: "good", 1: "bad"}, {"good": 0, "bad": 1}
    model.save_pretrained(tmp_path / "b")
    a, b = (Reward(f"{tmp_path / n}:good", LOADER)([Sample("tea", " is good")]) for n in "ab")
    assert_close(a, b)
    for spec in (f"{tmp_path / 'a'}:great", str(tmp_path / "a")):
        with pytest.raises(Exception, match="one of bad, good"):
            Reward(spec, LOADER)


def test_the_older_tokenizer_files_of_opt_add_its_bos_and_survive_export(tmp_path):
    theirs(CausalLM, DECODERS["opt"], tmp_path / "in")
    byte_tokenizer(["<s>", "<pad>", "</s>"]).model.save(str(tmp_path / "in"))
    special = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    settings = {"add_bos_token": True, "tokenizer_class": "GPT2Tokenizer"}
    edit_json(tmp_path / "in/tokenizer_config.json", **special, **settings)
    ours = load_tokenizer(tmp_path / "in")
    save_model(load_model(tmp_path / "in"), ours, tmp_path / "out")
    (ids,) = ours.prompts(["a pear, naïve 茶"])
    assert ids[0] == 2 and ids.count(2) == 1
    for folder in (tmp_path / "in", tmp_path / "out"):
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("a pear, naïve 茶") == ids
        assert load_tokenizer(folder).prompts(["a pear, naïve 茶"]) == [ids]
