"""A pattern selects the names that Python's `re.search` finds, or is refused with a reason."""

import random
import re
import sys

import pytest

import tensortap as tt

pytestmark = pytest.mark.filterwarnings("ignore:Possible .*:FutureWarning")

NAMES = [
    *["blocks.0.attn", "blocks_1", "gradient/fc.weight", "a", "aa", "aaa", "ab", "abab", "Ab", "b"],
    *["größe", "ÉTÉ", "été", "层0", "😀", "x٣", "x²", "e\u0301", "a\u203fb", "\u212a", "ς"],
    *["a\n", "a\nb", "a\rb", "a\vb", "a\x1cb", "a\x85b", "a\u180eb", "a\u2028b", "a b", "a\bb"],
    *["a]b", "[x", ":]", "a-b", "a{", "a{1, 2}", "a{}", "a#b", "a\\b", "(a)", "a\x01", "a8", "^"],
]
PATTERNS = r"""
    blocks(?=\b) (?=^a)a ^gr.ße$ (?i)été \u5c42 ^\w+$ []] [^]] ^.$ \U0001F600 \xe9 \é
    a\Z a$ \Aa (?m)a$ (?m)^b (?m)^$ a.b (?s)a.b \v [\v] \n [\b] \141 \01 [\1] [\141] \0 \f
    \t \a [\u0080-\udfff]
    ^a{,2}$ ^a{,}$ ^a{2}$ ^a{2,}$ ^a{1,2}?$ a{ a{} a{x} ^a{0}b ^a+$ ^a+?b ^(ab)+$ \(+
    [[:alpha:]] [:alpha:] [[.a.]] [[=a=]] [a\-z] [a-] [\w-] [--a] [\^] [a^] [\\] [.-:] [a&&b]
    \w \W \d \D \s \S a\sb a\Sb a\Wb ^[\w.]+$ ^[^\W\d]+$ [^\S\n] [^\s\w] x\w x\d e\b \Bb a\b \bb
    (?a)^\w+$ (?a)\W (?a)x\d (?a)a\sb (?a)r\b (?a)[^\w] (?u)^\w+$ ^(?a:\w)\w$ (?a)^(?u:\w)+$
    (?i)AB (?i)k (?i)Σ (?i)[A-B]$ (?i:A)b (?i)a(?-i:b) (?i)(?s)A.B (?ims)A.^B (?i)^[^a]
    (?P<x>a)(?P=x) (ab)\1 (a)\1[8] (a)?(?(1)b|x) (?P<x>a)?(?(x)b|层) (a)|\1b (?i)(a)\1
    (?<=a)b (?<!a)b (?<=ö)ß ^(?!gradient).*t (?<=\ba)a a(?#[)b a(?#x)+$ a| (|a)b () ^(a*)*$ (a+)+b
""".split()  # noqa: SIM905
PATTERNS += ["", "a{1, 2}", "(?x) a b # [ (", "(?x)a\\ b", "(?x)a[ #]b", "(?x:a b) ?", "(?x)a\x85b"]
if sys.version_info >= (3, 11):
    PATTERNS += ["a++a", "^a*+b", "^a{1,2}+a", "^(?>a|ab)$", "(?>a+)b"]


def record(folder, names):
    with tt.Hook(folder) as hook:
        for name in names:
            hook.save_scalar(name, 1.0)
    return tt.create_trial(folder)


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    return record(tmp_path_factory.mktemp("patterns") / "run", NAMES)


def assert_agrees(trial, pattern):
    expected = {name for name in NAMES if re.search(pattern, name)}
    assert set(trial.tensor_names(regex=pattern)) == expected, pattern


@pytest.mark.parametrize("pattern", PATTERNS, ids=ascii)
def test_a_pattern_matches_as_in_python(trial, pattern):
    assert_agrees(trial, pattern)


def test_an_escaped_name_matches_as_in_python(trial):
    for name in NAMES:
        assert_agrees(trial, f"^{re.escape(name)}$")


def test_random_patterns_match_as_in_python(trial):
    pieces = r"""a a b é . . ^ $ | ( ( ) ) ) [ [^ ] ] - : * + ? { } , 1 {2} {,2} (?: (?= (?! (?<=
        (?i: (?s: (?m: \w \W \s \S \d \b \B \Z \n \1 \\""".split()  # noqa: SIM905
    chooser = random.Random(0)
    for _ in range(20_000):
        pattern = "".join(chooser.choices(pieces, k=chooser.randint(1, 8)))
        try:
            re.compile(pattern)
        except re.error:
            continue
        assert_agrees(trial, pattern)


@pytest.mark.parametrize(
    "pattern",
    r"""( ) a)(b [a [] * a** (*UTF)a (?<x>a) (?R) (?|a) (?C1) (?P>x) (?P<x (?#a (?L)a (?) \ \p{L}
    \Qa\E \K \h \e \cA \x1 \x{41} \u12 \U00110000 \g1 \1 [\8] [\A] [\w-a] [z-a] a{2,1} (?<=a+)b
    """.split(),  # noqa: SIM905
)
def test_a_pattern_that_python_refuses_is_refused(trial, pattern):
    with pytest.raises(re.error):
        re.compile(pattern)
    with pytest.raises(ValueError, match="bad regex"):
        trial.tensor_names(regex=pattern)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"\N{DIGIT ONE}", "write the character itself"),
        ("(?ai)k", "'a' and 'i' cannot be combined"),
        ("a(?i)b", "must be at the start"),
        ("a{70000}", "number too big"),
    ],
)
def test_a_pattern_that_could_match_differently_is_refused(trial, pattern, reason):
    with pytest.raises(ValueError, match=reason):
        trial.tensor_names(regex=pattern)


def test_nested_repeats_get_the_right_answer_on_long_names(run):
    names = ["a" * 2000 + "!", "a" * 2000 + "!ab"]
    trial = record(run, names)
    for pattern in ["(a*)*b", "(a+)+b", r"(\w+\.?)+b$", "(a|aa)+b", ".*a.*a.*a.*b"]:
        assert trial.tensor_names(regex=pattern) == names[1:]
    assert trial.tensor_names(regex="^(?!.*b)(a*)*!$") == names[:1]


def test_a_long_list_of_alternatives_matches(trial):
    assert_agrees(trial, "|".join([*(f"layer{i}" for i in range(2000)), "^ab$"]))


def test_a_search_that_takes_too_long_names_the_pattern_and_the_remedy(run):
    trial = record(run, ["a" * 40 + "!"])
    with pytest.raises(ValueError, match=r"'\^\(a\+\)\+\\1\$' takes too long .* Simplify it"):
        trial.tensor_names(regex=r"^(a+)+\1$")
