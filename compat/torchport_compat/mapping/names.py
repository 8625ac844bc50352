"""What a name says: its words, the role of its tensor, and which of two layers came first."""

import re
from collections.abc import Iterable
from functools import lru_cache

NameParts = tuple[str, ...]  # a name, split at its scopes
Token = str | int

_TOKEN = re.compile(r"[A-Z]?[a-z]+(?:[123][dD](?![a-z]))?|[A-Z]+(?![a-z])|[0-9]{1,18}|[^\W\d_]+")

_ROLES = {
    "recurrent": "recurrent_kernel",
    "depthwise": "depthwise_kernel depthwise_weights depthwise_filter",
    "pointwise": "pointwise_kernel pointwise_weights pointwise_filter",
    "mean": "moving_mean running_mean pop_mean mean",
    "variance": "moving_variance moving_var running_variance running_var running_std pop_variance "
    "pop_var variance",
    "scale": "gamma scale",
    "bias": "bias biases beta offset b",
    "kernel": "kernel kernels weight weights w dw filter filters matrix embeddings",
}
_ROLE_OF = {
    tuple(phrase.split("_")): role for role, phrases in _ROLES.items() for phrase in phrases.split()
}

# These say what a layer is, or nothing at all; they do not say which layer it is.
_GENERIC = frozenset(
    re.findall(
        r"\w+",
        """batch block blocks bn cell connected conv conv1d conv2d conv3d convolution dense fc fully
        gru kernel l layer layers linear ln lstm model module net network norm normalization rnn
        sequential variable weight weights with""",
    )
)
_ABBREVIATIONS = {"q": "query", "k": "key", "v": "value", "o": "output", "attn": "attention"}
_EARLY = frozenset({"input", "in", "stem", "first", "fw", "forward", "depthwise"})
_LATE = frozenset({"output", "out", "logits", "final", "last", "bw", "backward", "pointwise"})
_SEQUENCES = [
    words.split()
    for words in (
        "first second third fourth fifth sixth",
        "encoder bottleneck decoder",
        "encode decode",
        "enc dec",
    )
]


@lru_cache(maxsize=2**16)
def tokens(text: str) -> tuple[Token, ...]:
    """Split a name into lower-case words and numbers.

    >>> tokens("encoder/Conv2D_10/LayerNorm")
    ('encoder', 'conv2d', 10, 'layer', 'norm')
    """
    return tuple(int(t) if t[0] in "0123456789" else t.lower() for t in _TOKEN.findall(text))


def token_order(name: str) -> list[tuple[int, str]]:
    """A sort key under which `dense_2` comes before `dense_10`."""
    return [(token, "") if isinstance(token, int) else (2**63, token) for token in tokens(name)]


@lru_cache(maxsize=2**16)
def split_role(leaf: str) -> tuple[str | None, str]:
    """Split the last part of a name into the tensor's role and what is left to name its layer.

    >>> split_role("W_conv1"), split_role("moving_mean"), split_role("Variable_3")
    (('kernel', 'conv_1'), ('mean', ''), (None, 'variable_3'))
    """
    words = tokens(re.sub(r"^([wWb])(?=[a-z]\d+$)", r"\1_", leaf))  # wc1, bd2
    for length in (2, 1):
        # `bias_weights` is a bias, and the last letter of `kernel_b` only tells layers apart.
        found = [
            (role, start)
            for start in range(len(words) - length + 1)
            if (role := _ROLE_OF.get(words[start : start + length]))  # type: ignore[arg-type]
        ]
        if found:
            role, start = min(found, key=lambda f: (len(str(words[f[1]])) == 1, f[0] == "kernel"))
            return role, "_".join(map(str, words[:start] + words[start + length :]))
    return None, "_".join(map(str, words))


def telling_words(names: Iterable[str]) -> frozenset[str]:
    """The words that could tell a layer from others of its shape."""
    return frozenset(t for name in names for t in tokens(name) if isinstance(t, str)) - _GENERIC


def spell_out(word: str, vocabulary: frozenset[str]) -> str:
    """The word of `vocabulary` that `word` shortens or extends, if there is just one."""
    word = word if word in vocabulary else _ABBREVIATIONS.get(word, word)
    if word in vocabulary or len(word) < 3:
        return word
    close = [
        other
        for other in vocabulary
        if len(other) >= 3 and (other.startswith(word) or word.startswith(other))
    ]
    return close[0] if len(close) == 1 else word


def compare_parts(first: str, second: str) -> int:
    """Which of two sibling names came first: -1, 1, or 0 if their words do not say.

    >>> compare_parts("dense_2", "dense_10"), compare_parts("left", "right")
    (-1, 0)
    """
    a, b = tokens(first), tokens(second)
    shared = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    shared = min(len(a), len(b)) if shared is None else shared
    x, y = (words[shared] if shared < len(words) else -1 for words in (a, b))
    if isinstance(x, int) and isinstance(y, int):
        return (x > y) - (x < y)
    after_number = shared > 0 and isinstance(a[shared - 1], int)
    if after_number and isinstance(x, str) and isinstance(y, str) and len(x) == len(y) == 1:
        return (x > y) - (x < y)  # res2a, res2b
    for sequence in _SEQUENCES:
        if x in sequence and y in sequence:
            return -1 if sequence.index(str(x)) < sequence.index(str(y)) else 1
    early, late = _stage(a[shared:]), _stage(b[shared:])
    return (early > late) - (early < late)


def _stage(words: tuple[Token, ...]) -> int:
    return (not _LATE.isdisjoint(words)) - (not _EARLY.isdisjoint(words))
