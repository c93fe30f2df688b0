import pytest

from inference_kit.errors import UsageError
from inference_kit.tools.codegen.label_files import read_labels


def parse_labels(directory, text):
    (directory / "labels").write_text(text, encoding="utf-8")
    return read_labels(directory / "labels")


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"3{separator}sea lion\n1{separator}café"
            for separator in [*" \t,;:=|", ": ", ". ", " - "]
        ),
        *(f"sea lion{separator}3\n\ncafé{separator}1\n" for separator in [*" \t,;:=|", ", "]),
        'id,name\n1,café\n3,"sea lion"\n,\n',
        "Label;Index;\nsea lion;3;\ncafé;1;",
        "index,mid,display_name\n1,/m/09x0r,café\n3,/m/0ytgt,sea lion",
        '{"3": "sea lion", "1": "café"}',
        '{"sea lion": 3, "café": 1}',
        "{1: 'café',\n 3: 'sea lion'}",
        '{"1": ["n01440764", "café"], "3": ["n01443537", "sea lion"]}',
        '{"model_type": "bert", "id2label": {"1": "café", "3": "sea lion"}}',
        '[{"id": 3, "name": "sea lion"}, {"id": 1, "name": "café"}]',
        "item {\n  id: 1\n  name: 'café'\n}\nitem {\n  id: 3\n  name: 'sea lion'\n}",
        '#\nitem { name: "/m/1" id: 3 display_name: "sea lion" keypoints { id: 0 label: "}" } }'
        '\nitem: { name: "caf\\303\\251", id: 1 }',
    ],
)
def test_stated_indices_are_read(tmp_path, text):
    assert parse_labels(tmp_path, text) == {1: "café", 3: "sea lion"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 Class 1\n1 Class 2", {0: "Class 1", 1: "Class 2"}),
        ("0,tench, Tinca tinca\n1,goldfish", {0: "tench, Tinca tinca", 1: "goldfish"}),
        ('"a, b"\n"c"', ["a, b", "c"]),
        ("cat,,\ndog,,", ["cat", "dog"]),
        ("['cat', 'dog']", ["cat", "dog"]),
    ],
)
def test_names_are_separated_from_markup(tmp_path, text, expected):
    assert parse_labels(tmp_path, text) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1", "2"],
        ["Class 1", "Class 2"],
        ["iPhone 12", "Galaxy 21"],
        ["[PAD]", "O", "B-PER"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["0-9", "10-19"],
        ["7 up", "cola", "water"],
        ["LABEL_0", "LABEL_1"],
    ],
)
def test_plain_names_are_unchanged(tmp_path, names):
    assert parse_labels(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["cat", "dog"', "as JSON"),
        ('{"0": "cat", "0": "dog"}', "index 0 is both 'cat' and 'dog'"),
        ('{"a": "cat"}', "expected an index"),
        ("item { name: 'cat' }", "as a pbtxt label map"),
        ("item { id: 1 name: 'cat'", "unbalanced"),
        ("0 cat\n1 dog\nbird", "'bird' has none"),
        ("cat,0\ndog,-1", "-1"),
        ("0 stars\n1 star\n2 stars", "an index or part of the name"),
        ("0,1\n1,0", "expected an id and a name"),
        ("cat,0,1\ndog,1,0", "expected an id and a name"),
        ("label\ncat\ndog", "a header or a label"),
        ("cat,dog", "several labels"),
        ("names:\n  0: cat\n  1: dog", "'names:' has none"),
        ("[0, 1]", "expected a list of names"),
        ("cat,1.0\ndog,0.0", "expected a name and an integer index"),
        ("cat,n/a\ndog,0\nbird,2", "got 'n/a' and 'cat'"),
        ('// exported\n["cat", "dog"]', "unsupported format"),
        ("- cat\n- dog", "YAML"),
        ("[\ncat,\ndog\n]", "unsupported format"),
        ('LABELS = [\n"cat",\n"dog",\n]', "unsupported format"),
        ("\n", "no labels"),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected(tmp_path, text, message):
    with pytest.raises(UsageError, match=message) as error:
        parse_labels(tmp_path, text)
    assert f"--labels {tmp_path / 'labels'}" in str(error.value)
