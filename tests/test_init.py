import pytest
from helpers import failure, train, words

from minirlhf.commands import main
from minirlhf.pretrained import load_config, load_tokenizer


@pytest.mark.parametrize("kind", [[], ["--words"]])
def test_a_new_model_has_the_datas_words_as_tokens_and_learns(kind, tmp_path, capsys):
    data, out = tmp_path / "a.txt", tmp_path / "new"
    data.write_text("ACGT TTGA CCGA\n" * 20)
    command = ["init", *words(data=data, out=out, layers=1, width=16, heads=2, context=24), *kind]
    main(command)
    tokenizer, config = load_tokenizer(out), load_config(out)
    (ids,) = tokenizer.responses(["ACGT"], [" TTGA CCGA"])
    assert len(ids) == 3 and tokenizer.decode(ids) == " TTGA CCGA"
    assert (config.layers, config.width, config.context) == (1, 16, 24)

    lines = train("sft", model=out, data=data, out=tmp_path / "run", steps=30, lr=1e-2)
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert "not empty" in failure(capsys, main, command)
    assert "multiple of --heads" in failure(capsys, main, [*command, "--heads", "3"])


@pytest.mark.parametrize("flag", ["--vocab-size 1", f"--seed {2**64}"])
def test_an_impossible_number_is_named(flag, pairs, tmp_path, capsys):
    command = ["init", *words(data=pairs, out=tmp_path, words=True), *flag.split()]
    assert flag.split()[0] in failure(capsys, main, command)
