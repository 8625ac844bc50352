import pytest

from torchport_compat.documents import parse_yaml, read_settings
from torchport_compat.errors import ConfigError, TorchportError, printable
from torchport_compat.files import atomic_path, read_text, write_text

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "expands past the limit"),
        ("[" * 10_000, "nesting is over the limit"),
        ("a: &a [*a]", "contains it"),
        ("a: 1\nb: 2\na: 3", "source:3: the key 'a' is given twice"),
        ("a: !!python/name:os.getcwd", "source:1"),
        ("a: 2001-13-45", "not valid YAML"),
    ],
    ids=["aliases", "nesting", "cycle", "repeated key", "python tag", "date"],
)
def test_yaml_that_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_yaml(text, "source")


def test_exponents_need_no_dot_and_merges_may_override():
    text = "a: &a {rate: 1e-3, name: '1e-3'}\nb: {<<: *a, rate: 2E3}"
    assert parse_yaml(text, "source") == {
        "a": {"rate": 0.001, "name": "1e-3"},
        "b": {"rate": 2000.0, "name": "1e-3"},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "a").write_text("café\nb\n", encoding=encoding, newline=newline)
    assert read_text(tmp_path / "a") == "café\nb\n"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", b"\0\1\2", "not a text file"),
        ("a.yaml", b"- 1", "keys and values"),
        ("a.json", b"{", "not valid JSON"),
        ("a.toml", b"a =", "not valid TOML"),
        ("a.yaml", b" " * 2**23, "over the limit"),
    ],
    ids=["binary", "list", "json", "toml", "large"],
)
def test_files_that_are_no_settings(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_settings(tmp_path / name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail():
        with atomic_path(tmp_path / "a") as partial:
            partial.write_text("new")
            raise KeyboardInterrupt

    write_text(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    with pytest.raises(TorchportError, match="--force"):
        write_text(tmp_path / "a", "new", overwrite=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_control_characters_are_escaped():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"
