import json

import pytest
from data_files import WORDS, export

from optimize_model import InputError
from optimize_model.inputs.data.examples import Example
from optimize_model.inputs.data.tokenizer import Tokenizer
from optimize_model.models.settings import Settings

CHAT = Example("row 1", "chat", ({"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}))
TEMPLATE = """{{ bos_token }} {% for turn in messages %}{{ 'w2' if turn.role == 'user' else 'w3' }}
{% generation %}{{ turn.content }} {% endgeneration %}{% endfor %}{% if add_generation_prompt %} w3{% endif %}"""


def tokenizer_with(folder, longest=None, **files):
    """It ends each text with [SEP], and its tokenizer.json cuts at 4 tokens."""
    model = export(folder, "bert-optimum-eager-op14")
    config = json.loads((folder / "tokenizer.json").read_text())
    config["post_processor"]["single"].append({"SpecialToken": {"id": "[SEP]", "type_id": 0}})
    config["post_processor"]["special_tokens"] = {"[SEP]": {"id": "[SEP]", "ids": [1], "tokens": ["[SEP]"]}}
    config["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    for name, content in (files | {"tokenizer": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer(Settings.beside(model), longest, len(WORDS))


def ids(tokenizer, example):
    return tokenizer.encode(example)[0][0].tolist()


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({}, 512),
        ({"tokenizer_config": {"model_max_length": 20}, "config": {"max_position_embeddings": 22}}, 20),
        ({"tokenizer_config": {"model_max_length": 1e30}, "config": {"max_position_embeddings": 22}}, 22),
        ({"tokenizer_config": {"model_max_length": 20}, "sentence_bert_config": {"max_seq_length": 9}}, 9),
        ({"tokenizer_config": {"model_max_length": 20}, "longest": 7}, 7),
    ],
)
def test_a_text_is_cut_where_the_models_own_library_cuts_it(tmp_path, files, length):
    assert ids(tokenizer_with(tmp_path, **files), Example("", "text", "w5 " * 600)) == [5] * (length - 1) + [1]


def test_pairs_get_their_types_and_ids_decode(tmp_path):
    tokenizer = tokenizer_with(tmp_path)
    tokens, types = tokenizer.encode(Example("", "pair", ("w3", "w4 w5")))
    assert types.tolist() == [[0, 1, 1]] and tokenizer.decode(tokens[0]) == "w3 w4 w5"


def test_a_chat_goes_through_the_template_which_alone_adds_special_tokens(tmp_path):
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "w9"}, "eos_token": "w8"}
    tokenizer = tokenizer_with(tmp_path, tokenizer_config=config, config={"eos_token_id": [4]})
    assert ids(tokenizer, CHAT) == [9, 2, 5, 6, 3, 7] and tokenizer.end_ids == [4, 8]
    for example in (CHAT, Example("", "text", "w5 w6")):
        assert ids(tokenizer, tokenizer.as_prompt(example)) == [9, 2, 5, 6, 3]


def test_without_a_template_a_chat_is_its_texts_after_the_default_prompt(tmp_path):
    prompts = {"prompts": {"query": "w9 "}, "default_prompt_name": "query"}
    assert ids(tokenizer_with(tmp_path, config_sentence_transformers=prompts), CHAT) == [9, 5, 6, 7, 1]


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}", "{% if", "{{ raise_exception('no') }}"]
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(tmp_path, template):
    with pytest.raises(InputError, match="row 1: the model's chat template fails"):
        tokenizer_with(tmp_path, tokenizer_config={"chat_template": template}).encode(CHAT)
