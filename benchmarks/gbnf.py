"""Whether GBNF means what it means in llama.cpp, with its own `test-gbnf-validator` as the judge.

python -m benchmarks.gbnf PATH/TO/test-gbnf-validator

Each grammar below is tried on its listed texts, on a random-token model's replies, and on small changes to those.
"""

import argparse
import random
import subprocess
import tempfile
from pathlib import Path

from benchmarks.guiding import passes_unchanged, random_reply
from benchmarks.server import SMALL_MODEL
from endstop.guidance import TokenizerInfo, compile_constraint

_REPLIES = 6  # for each grammar
_CHANGES = 3  # of each text

# Each grammar with texts that it takes, and texts that it does not. The tests hold Endstop to the same table.
CASES: list[tuple[str, list[str], list[str]]] = [
    ('root ::= " " ("None" | [A-Z] [a-z]+) "\\n"', [" Norway\n", " None\n", " Nonesuch\n"], [" N\n", " none\n"]),
    ('root ::= "None" | [A-Z] rest | "(" root ")"\nrest ::= [a-z] rest? | root', ["Norway", "(Non)", "NNone"], ["(N)"]),
    ('root ::= item ("," item)*\nitem ::= "ab" | "abcd" "!" | "a" "bce" | "[" root "]"', ["abce,[ab,abcd!]"], ["abc"]),
    ('root ::= w "s." | "<" root ">"\nw ::= [a-z]+', ["cats.", "<<ss.>>"], ["s.", "<cat.>"]),
    ('root ::= [^\\n]+ " Verdict: " ("yes" | "no")', ["Verdict: no Verdict: yes"], [" Verdict: no", "a\n Verdict: no"]),
    ('root ::= n n | "(" root ")"\nn ::= [0-9]{1,2}', ["12", "(123)", "1234"], ["1", "12345"]),
    ('root ::= "d\\u00e9c" "\\x41"? [\\U0001F44D-\\U0001F44E]', ["déc👍", "décA👎"], ["dec👍", "déc👏"]),
    ('root ::= "\\"" [^"\\\\\\u0000-\\u001F]{1,20} "\\""', ['"été 🦜"'], ['"a\tb"', '"a\\b"', '""']),
    ("root ::= [+\\-]? [0-9]{1,3} [a-] [-z] [\\[\\]]", ["-12--[", "+1az]"], [",1az]", "1bz]"]),
    ('root ::= "Name: " [A-Z] "\nAge: " [0-9]+', ["Name: A\nAge: 1"], ["Name: A Age: 1"]),
    ("root ::= .{1,3}", ["\n", "é\r🦜"], ["", "abcd"]),
    ("root ::= [[] [a-z&&]+ [~~] [\\]] [^^] [/$.]", ["[a&b~]x$"], ["[aB~]x$", "[a~]^.", "[a~]xy"]),
    ('root ::= ( "a" | ) "b"{2} "c"{0} "d"{1,} # one\n# two\n', ["bbd", "abbdd"], ["abd", "bbcd"]),
    ('root ::= (\n  "a" # one\n  | "#"\n) x-1\nx-1 ::= "no"\nx-1 ::=\n "y" |\n "z"', ["ay", "#z"], ["ano"]),
    (
        'root ::= ws value ws\nvalue ::= "[" ws (root ("," root)*)? ws "]" | [0-9]+\nws ::= ([ \\n] ws)?',
        [" [ 1 ,[]\n]"],
        ["[1 2]"],
    ),
    ('root ::= "yes" | "no" more\nmore ::= "," more', ["yes"], ["no", "no,"]),
    ('root ::= ("a" root "b"){0,2} "é"?', ["", "aabbaébé"], ["ababab", "aéb b"]),
]


def _is_valid(validator: Path, folder: Path, grammar: str, text: str) -> bool:
    (folder / "grammar").write_bytes(grammar.encode())
    (folder / "text").write_bytes(text.encode())
    output = subprocess.run([validator, folder / "grammar", folder / "text"], capture_output=True, check=True).stdout
    return output.startswith(b"Input string is valid")


def _changed(text: str, others: str, rng: random.Random) -> str:
    start = rng.randrange(len(text) + 1)
    return text[:start] + rng.choice(["", rng.choice(others)]) + text[start + rng.randrange(2) :]


def _main(validator: Path, folder: Path, info: TokenizerInfo) -> None:
    rng, verdicts = random.Random(0), []
    for grammar, good, bad in CASES:
        compiled = compile_constraint(info, grammar=grammar)
        budget = (compiled.required_tokens or 0) + 8
        texts = [
            *good,
            *bad,
            *(random_reply(compiled.guide(budget), info, budget, seed).text for seed in range(_REPLIES)),
        ]
        texts += [_changed(text, "".join(good + bad), rng) for text in texts for _ in range(_CHANGES)]
        for text in dict.fromkeys(each for each in texts if "\0" not in each):  # which ends a string in C
            theirs, ours = _is_valid(validator, folder, grammar, text), passes_unchanged(compiled, text)
            verdicts.append((theirs, ours))
            if theirs != ours:
                print(f"llama.cpp {'takes' if theirs else 'refuses'} {text!r} under {grammar!r}")
    num_same, num_valid = sum(one == other for one, other in verdicts), sum(one for one, _ in verdicts)
    print(f"{len(CASES)} grammars: the same verdict on {num_same} of {len(verdicts)} texts, {num_valid} of them valid")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("validator", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL, help="for its vocabulary")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        _main(args.validator, Path(name), TokenizerInfo.from_pretrained(args.model))
