import itertools
import json
import tracemalloc

import duckdb
import numpy as np
import pytest

from optimize_model import InputError
from optimize_model.inputs.data import examples
from optimize_model.inputs.data.reading import read_examples
from optimize_model.inputs.data.stock import stock_examples

USER, REPLY = {"role": "user", "content": "one, two"}, {"role": "assistant", "content": "café"}


@pytest.fixture
def read(tmp_path):
    def read(name, content, takes="text", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(path, takes, **options)

    return read


def labelled(found):
    return {example.content: example.label for example in found.items}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\ncafé\none, two\n"),
        ("a.TXT", "\ufeffone, two \r\n\r\ncafé"),
        ("a.txt", "one, two\rcafé\r"),
        ("a.jsonl", '"one, two"\n\n{"id": 1, "Text": "caf\\u00e9"}\n{"text": null}'),
        ("a.jsonl", '{"text": "one, two"}\n{"text": " "}\n{"sentence": 1, "text": "café"}'),
        ("a.jsonl", '[{"text": "one, two"}, {"text": "café"}]'),
        ("a.json", '["one, two", "café"]'),
        ("a.json", '{"version": 1, "data": [{"body": "one, two"}, {"body": "café"}]}'),
        ("a[1].csv", '\ufeffid, text\r\n1,"one, two"\n,\r\n  \n2,café\r\n'),
        ("a.csv", "text;label\none, two;1\ncafé;0"),
        ("a.csv", "sep=;\r\nreview;stars\r\none, two;1\r\ncafé;0"),
        ("a.csv", 'Reviews of May,,\n,,\nid,review,stars\n1,"one, two",1\n2,café,0'),
        ("a.csv", 'Reviews, May\n\nid,text,stars\n1,"one, two",1\nid,text,stars\n2,café,0'),
        ("a.csv", "text\none, two\ncafé"),
        ("a.tsv", "review\tstars\none, two\t5\ncafé\t1\n"),
        ("a.tsv", '"text"\t"stars"\n"one, two"\t5\ncafé\t1\n'),
        ("a.tsv", "id;text\n1;one, two\n2;café\n"),
    ],
)
def test_files_as_people_save_them_give_the_same_texts(read, name, content):
    assert set(labelled(read(name, content))) == {"one, two", "café"}


def test_quotes_in_a_tsv_file_are_text_unless_they_pair_up(read):
    assert set(labelled(read("a.tsv", 'text\tn\n"a ""b""\n\nc"\t1\n'))) == {'a "b"\n\nc'}
    assert set(labelled(read("a.tsv", 'text\tn\n"Yes," he said\t1\n"open\t2\n'))) == {'"Yes," he said', '"open'}


def test_a_long_cell_is_cut(read):
    (example,) = read("a.csv", f"text,n\n{'word ' * 100_000},1\n").items
    assert len(example.content) == examples.MOST_CHARACTERS


def test_parquet_holds_texts_with_labels_and_images_as_bytes(tmp_path):
    path = tmp_path / "a.parquet"
    duckdb.sql("select 'a b' as text, 3 as label, {bytes: 'png'::blob, path: 'x'} as image").write_parquet(str(path))
    assert labelled(read_examples(path, "text")) == {"a b": 3}
    assert labelled(read_examples(path, "image")) == {b"png": 3}


def test_the_field_is_chosen_from_many_rows_and_shown(read):
    found = read("a.csv", "review,mood\n10/10,good\nvery nice,good\nnot nice,bad\n", label="Mood")
    assert labelled(found) == {"10/10": "good", "very nice": "good", "not nice": "bad"}
    assert (found.count, found.field, found.label_field) == (3, "'review'", "'mood'")
    assert repr(found.items[0].content) in found.describe()


def test_control_characters_in_the_shown_text_are_escaped(read):
    assert read("a.jsonl", json.dumps("a\x1b[2J\nb")).describe().isprintable()


def test_a_field_or_a_pair_can_be_picked(read):
    content = '{"title": "a b", "translation": {"en": "c d", "de": "e f"}}'
    with pytest.raises(InputError, match=r"'title', 'translation\.en', 'translation\.de'.*--data-field"):
        read("a.jsonl", content)
    assert labelled(read("a.jsonl", content, field="translation.en", label="translation.de")) == {"c d": "e f"}
    assert labelled(read("a.jsonl", content, field="Title, translation.de")) == {("a b", "e f"): None}
    with pytest.raises(InputError, match="no field 'body'; it has 'title'"):
        read("a.jsonl", content, field="body")
    with pytest.raises(InputError, match="no fields"):
        read("a.txt", "a b", field="body")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "document,query\nb c,a\n"),
        ("a.jsonl", '["a", "b c"]'),
        ("a.json", '[{"query": "a", "passage": "b c"}]'),
    ],
)
def test_pairs_keep_their_order(read, name, content):
    assert [(example.kind, example.content) for example in read(name, content).items] == [("pair", ("a", "b c"))]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "ignored", "messages": [USER, REPLY]},
        {"id": "chat_0", "conversations": [{"from": "human", "value": "one, two"}, {"from": "gpt", "value": "café"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "one, two"}]}, REPLY]},
        {"prompt": [USER], "completion": [REPLY]},
        {"instruction": "one, two", "input": "", "output": "café"},
        [USER, REPLY],
    ],
)
def test_every_spelling_of_a_chat_gives_its_turns(read, record):
    (example,) = read("a.jsonl", json.dumps(record), for_decoder=True).items
    assert (example.kind, example.content) == ("chat", (USER, REPLY))


def test_a_completion_is_text_for_a_decoder_and_a_label_for_another_model(read):
    content = '{"prompt": "The sky is", "completion": " blue."}'
    assert labelled(read("a.jsonl", content, for_decoder=True)) == {"The sky is blue.": None}
    assert labelled(read("a.jsonl", content)) == {"The sky is": " blue."}


def test_a_decoder_reads_all_of_a_txt_file_in_passages(read):
    words = [f"w{number}" for number in range(3000)]
    found = read("a.txt", "\n".join(words[:1000]) + "\n" + " ".join(words[1000:]), for_decoder=True)
    assert sorted(word for example in found.items for word in example.content.split()) == sorted(words)
    assert 8 <= found.count <= 32


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.csv", "text\nfine".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.jsonl", '"fine"\n{oops', "Malformed JSON"),
        ("a.jsonl", '"fine"\n3', "row 2: no text"),
        ("a.jsonl", '{"id": "chat_0", "turns": [{"speaker": "a", "words": "b c"}]}\n' * 2, "cannot tell"),
        ("a.jsonl", '{"text": "a b", "content": "c d"}', "cannot tell"),
        ("a.jsonl", '{"text": "a b"}\n{"title": "c d"}', "row 2 has no field 'text'"),
        ("a.csv", "text,label\nfine,1\none, two,0", "Line: 3"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nlost,0\n', "unterminated quote"),
        ("a.csv", "text\n", "no sample"),
        ("a.parquet", "text", "cannot read it"),
        ("a.png", "", "this model takes text"),
        ("a.docx", "", "of these types"),
    ],
)
def test_bad_data_gets_one_line_that_names_the_file(read, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(name, content)
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_a_large_file_is_sampled_evenly_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_MOST_TEXTS", 200)
    (path := tmp_path / "a.txt").write_text("".join(f"{number} {'x' * 400}\n" for number in range(10_000)))
    tracemalloc.start()
    found = read_examples(path, "text")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    numbers = [int(example.content.split()[0]) for example in found.items]
    assert (found.count, len(set(numbers))) == (10_000, 200) and peak < path.stat().st_size / 8
    assert np.histogram(numbers, 4, (0, 10_000))[0].min() > 30 and numbers != sorted(numbers)


def test_any_iterable_is_data():
    assert labelled(read_examples([("a b", 1), {"text": "c", "label": 0}, "d"], "text")) == {
        "a b": 1,
        "c": 0,
        "d": None,
    }
    assert len(read_examples(map(str, itertools.count()), "text").items) == examples.most_kept("text")
    found = read_examples(({"x": np.full((1, 2), number)} for number in range(3)), "text")
    assert found.takes == "arrays" and sorted(example.content["x"][0, 0] for example in found.items) == [0, 1, 2]
    with pytest.raises(InputError, match="iterable"):
        read_examples(3, "text")
    with pytest.raises(InputError, match="sample 1 of the data is not a dict"):
        read_examples(["a"], None)


def test_media_get_their_labels_from_folders_transcripts_or_a_table(tmp_path):
    for name in ("cat/1.png", "dog/2.JPG", "dog/._2.png", "a.wav", "a.txt", "info.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("hello\nthere")
    assert labelled(read_examples(tmp_path, "image")) == {tmp_path / "cat/1.png": "cat", tmp_path / "dog/2.JPG": "dog"}
    assert labelled(read_examples(tmp_path, "audio")) == {tmp_path / "a.wav": "hello there"}
    (tmp_path / "metadata.csv").write_text("file_name,label\ncat/1.png,7\n")
    assert labelled(read_examples(tmp_path, "image")) == {tmp_path / "cat/1.png": "7"}


@pytest.mark.parametrize(("kind", "parts"), [("text", 1), ("pair", 2), ("instruction", 1)])
def test_the_built_in_text_is_shipped(kind, parts):
    found = stock_examples(kind)
    assert found.count > 100 and all(len(example.texts) == parts and all(example.texts) for example in found.items)
